/*
 * warm-policy: the part of the agent that has the policy loaded, and a forked child waiting for the next
 * step. That child becomes the step's policy process. shardguard/agent/warm.py starts this program, as root.
 *
 *   warm-policy LIBRARY          serve the listening socket that is its input; print one line when ready
 *   warm-policy LIBRARY --try    run the policy once, on an invented step, and exit
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "policy.h"

#define LISTENER STDIN_FILENO
/* The next child is forked this long after a step has taken one, so as not to compete with that launch. */
#define PAUSE_MS 40

static const struct policy *policy;
static const char *library;
static char head[sizeof PROTOCOL + LONGEST_IDENTITY] = PROTOCOL; /* of a request that it can serve */
static char *const identity = head + sizeof PROTOCOL - 1;

static bool step_is_waiting(int ms)
{
	return await_input(LISTENER, now_ms() + ms);
}

/* Gives the request's length, or 0 unless it is one for this installation and has all its descriptors. */
static size_t receive_request(char *request, int *channels)
{
	size_t size = (CHANNELS - 1) * sizeof *channels;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(CHANNELS * sizeof(int))];
	struct msghdr message = {
		.msg_iov = &(struct iovec){ request, LONGEST_REQUEST }, .msg_iovlen = 1,
		.msg_control = control, .msg_controllen = sizeof control,
	};
	ssize_t length = recvmsg(channels[TASKS], &message, MSG_CMSG_CLOEXEC);
	const struct cmsghdr *header = length > (ssize_t)strlen(head) ? CMSG_FIRSTHDR(&message) : NULL;

	if (!header || header->cmsg_len != CMSG_LEN(size) || strcmp(request, head) != 0)
		return 0;
	memcpy(channels + 1, CMSG_DATA(header), size);
	return length;
}

static _Noreturn void serve(int step, pid_t parent)
{
	static char request[LONGEST_REQUEST];
	int channels[CHANNELS] = { [TASKS] = step };
	void *page = MAP_FAILED;

	if (!peer_is_us(step) || !await_input(step, now_ms() + 1000))
		_exit(0);

	size_t length = receive_request(request, channels), skipped = strlen(head) + 1;
	if (length)
		page = mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, channels[PAGE], 0);
	if (page == MAP_FAILED) {
		dprintf(step, "%c%s", REFUSED, identity);
		_exit(0);
	}
	/* From here on it is the step's, and outlives the agent. */
	prctl(PR_SET_PDEATHSIG, 0);
	setsid();
	if (write(step, &(char){ ACCEPTED }, 1) != 1)
		_exit(0); /* slurmstepd has stopped waiting, and embeds the interpreter */
	policy_run(library, request + skipped, length - skipped, channels, page, parent);
}

/* Closing `untaken` tells the parent to fork the next child. */
static _Noreturn void wait_for_step(pid_t parent, int untaken)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		_exit(0);
	signal(SIGCHLD, SIG_DFL);
	if (!step_is_waiting(0))
		policy->rehearse(library, true); /* which copies the pages that the real run will write to */

	int step = accept4(LISTENER, NULL, NULL, SOCK_CLOEXEC);
	if (step < 0) {
		sleep(1);
		_exit(1);
	}
	dup2(STDOUT_FILENO, LISTENER); /* /dev/null: a job's user must hold nothing of the agent's */
	close(untaken);
	serve(step, parent);
}

static _Noreturn void keep_a_child_waiting(void)
{
	signal(SIGCHLD, SIG_IGN);
	for (pid_t self = getpid();;) {
		int untaken[2];

		if (pipe2(untaken, O_CLOEXEC) != 0)
			_exit(1);
		pid_t child = fork();
		if (child < 0)
			_exit(1);
		close(untaken[child == 0 ? 0 : 1]);
		if (child == 0)
			wait_for_step(self, untaken[1]);
		await_input(untaken[0], LLONG_MAX);
		close(untaken[0]);
		step_is_waiting(PAUSE_MS);
	}
}

/* The bindings take their symbols from libslurm, which reads slurm.conf here, and exits if that is bad. */
static bool start_slurm(void)
{
	void *slurm = dlopen(LIBSLURM, RTLD_LAZY | RTLD_GLOBAL);
	void (*init)(const char *) = slurm ? dlsym(slurm, "slurm_init") : NULL;

	if (init)
		init(NULL);
	return init;
}

static const char *warm_up(bool has_slurm)
{
	const char *failure = NULL;

	/* Before it is loaded: if policy.so is replaced in between, every request is refused. */
	policy_identity(identity, library);
	if (!(policy = policy_load(library)) || (has_slurm && !start_slurm()))
		return dlerror();
	/* Python specializes its byte code over the first few runs. */
	for (int run = 0; run < 10 && !failure; run++)
		failure = policy->rehearse(library, has_slurm);
	return failure;
}

int main(int count, char **words)
{
	if (count != 2 && (count != 3 || strcmp(words[2], "--try") != 0)) {
		fputs("shardguard's agent runs this program; see `shardguard check --health`\n", stderr);
		return 2;
	}
	library = words[1];
	prctl(PR_SET_NAME, "shardguard-warm");
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	signal(SIGPIPE, SIG_IGN);

	const char *failure = warm_up(count == 2);
	if (dprintf(STDOUT_FILENO, "%s\n", failure ? failure : "ready") < 0 || failure || count == 3)
		return failure != NULL;

	int null = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (dup2(null, STDOUT_FILENO) < 0 || dup2(null, STDERR_FILENO) < 0)
		return 1;
	close(null);
	keep_a_child_waiting();
}
