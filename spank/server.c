/*
 * The policy process: one for each step and node, run as the job's user. It starts the interpreter while
 * slurmstepd is still setting up the step, answers each task, and ends. Whatever goes wrong in it, a task
 * sees only a closed socket and `last_words`.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#include "embed.h"
#include "plugin.h"

static struct shared *shared;
static char too_slow[64];

__attribute__((format(printf, 1, 2))) static _Noreturn void die(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(shared->last_words, sizeof shared->last_words, format, arguments);
	va_end(arguments);
	_exit(1);
}

static void on_signal(int number)
{
	strcpy(shared->last_words, number == SIGALRM ? too_slow : "the policy crashed");
	_exit(1);
}

/* A crash says so, and leaves no core file of slurmstepd's memory. */
static void catch_signals(int timeout_ms)
{
	static const int fatal[] = { SIGALRM, SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE };

	snprintf(too_slow, sizeof too_slow, "the policy did not finish within timeout=%g s", timeout_ms / 1000.0);
	for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
		signal(fatal[i], on_signal);
}

/* The kernel kills this process, however stuck it is, when slurmstepd closes the pipe's other end. */
static void end_with_step(int lifeline)
{
	if (fcntl(lifeline, F_SETOWN, getpid()) == 0 && fcntl(lifeline, F_SETSIG, SIGKILL) == 0)
		fcntl(lifeline, F_SETFL, O_ASYNC);
}

static void set_alarm(int ms)
{
	struct itimerval timer = { .it_value = { ms / 1000, ms % 1000 * 1000 } };
	setitimer(ITIMER_REAL, &timer, NULL);
}

static void become_user(spank_t spank, uid_t uid)
{
	gid_t gid, *groups = NULL;
	int group_count = 0;

	if (spank_get_item(spank, S_JOB_GID, &gid) != ESPANK_SUCCESS)
		die("Slurm gave no group for this step");
	spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &groups, &group_count);
	if (geteuid() == 0 && (setgroups(group_count, groups) != 0 || setresgid(gid, gid, gid) != 0))
		die("cannot take the job's groups: %s", strerror(errno));
	if (setresuid(uid, uid, uid) != 0)
		die("cannot become the job's user: %s", strerror(errno));
	/* This is still a copy of slurmstepd's memory, which the user must not read or trace. */
	prctl(PR_SET_DUMPABLE, 0);
}

static const struct policy *load_policy(const char *folder)
{
	char path[PATH_MAX + 16];

	snprintf(path, sizeof path, "%s/policy.so", folder);
	/* Global, or Python's extension modules cannot find libpython's symbols. */
	void *library = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
	const struct policy *policy = library ? dlsym(library, POLICY_SYMBOL_NAME) : NULL;
	if (!policy)
		die("cannot load the Python interpreter: %s; run `shardguard check`", dlerror());
	return policy;
}

static void start(const struct policy *policy, const char *folder, const struct step *step, uid_t daemon_uid,
		  const char *stepd, long long started_ms)
{
	char *facts[10];
	int n = 0;

#define FACT(...) (asprintf(&facts[n++], __VA_ARGS__) < 0 ? die("out of memory") : (void)0)
	FACT("job=%u", step->job_id);
	FACT("step=%s", step->name);
	FACT("tasks=%u", step->tasks);
	FACT("shards=%d", step->has_shards);
	FACT("node=%s", step->node);
	FACT("option=%s", step->option);
	FACT("ledger=%s", step->state.ledger);
	FACT("daemon_uid=%u", daemon_uid);
	FACT("stepd=%s", stepd);
	FACT("started_ms=%lld", started_ms);

	const char *failure = policy->start(folder, n, facts, step->config.count, step->config.words);
	if (failure)
		die("%s", failure);
}

/* Each task sends one end of a socket of its own. Gives -1 when slurmstepd and its tasks have gone. */
static int next_task(int fd)
{
	char byte;
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control;
	struct msghdr message = {
		.msg_iov = &(struct iovec){ &byte, 1 }, .msg_iovlen = 1,
		.msg_control = &control, .msg_controllen = sizeof control,
	};
	ssize_t received;
	int task = -1;

	while ((received = recvmsg(fd, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
		;
	if (received > 0 && CMSG_FIRSTHDR(&message))
		memcpy(&task, CMSG_DATA(&control.header), sizeof task);
	return task;
}

void server_run(const struct step *step, spank_t spank, int fd, int lifeline)
{
	char stepd[PATH_MAX] = "";
	uid_t daemon_uid = geteuid();
	long long started_ms = now_ms();

	shared = step->shared;
	leave_slurm(fd, lifeline);
	end_with_step(lifeline);
	prctl(PR_SET_NAME, "shardguard");
	catch_signals(step->config.timeout_ms);
	set_alarm(step->config.timeout_ms);
	if (readlink("/proc/self/exe", stepd, sizeof stepd - 1) < 0)
		stepd[0] = '\0';
	become_user(spank, step->uid);

	const char *folder = library_dir();
	const struct policy *policy = load_policy(folder);
	start(policy, folder, step, daemon_uid, stepd, started_ms);

	for (uint32_t served = 0; served < step->tasks; served++) {
		set_alarm(0); /* a task may be long in coming: another plugin may be fetching its container */
		int task = next_task(fd);
		if (task < 0)
			break;
		set_alarm(step->config.timeout_ms);
		const char *failure = policy->answer(task);
		if (failure)
			die("%s", failure);
		close(task);
	}
	_exit(0);
}
