/*
 * The policy process: one for each step and node, run as the job's user. It is the agent's waiting child, or
 * else a fork of slurmstepd, which starts the interpreter while the step is still being set up. It answers
 * each task, and ends. Whatever goes wrong in it, a task sees only a closed socket and `last_words`.
 */
#include <dlfcn.h>
#include <errno.h>
#include <grp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "launch.h"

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

static void become_user(const struct launch *launch)
{
	uid_t uid = launch->uid;
	gid_t gid = launch->gid;

	if (geteuid() == 0 && (setgroups(launch->group_count, launch->groups) != 0 || setresgid(gid, gid, gid) != 0))
		die("cannot take the job's groups: %s", strerror(errno));
	if (setresuid(uid, uid, uid) != 0)
		die("cannot become the job's user: %s", strerror(errno));
	/* This is still a copy of slurmstepd's or the agent's memory, which the user must not read or trace. */
	prctl(PR_SET_DUMPABLE, 0);
}

/* One of policy.so's symbols, or NULL with dlerror() set. The first call loads it. */
const void *server_load(const char *library, const char *symbol)
{
	static void *loaded;
	char path[PATH_MAX + 16];

	snprintf(path, sizeof path, "%s/policy.so", library);
	/* Global, or Python's extension modules cannot find libpython's symbols. */
	loaded = loaded ? loaded : dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
	return loaded ? dlsym(loaded, symbol) : NULL;
}

static void check(const char *failure)
{
	if (failure)
		die("%s", failure);
}

/* The launch's facts, and one more: the job's record, which is empty if it has not come by half of `timeout`. */
static char **with_record(const struct launch *launch, int query)
{
	char **facts = calloc(launch->fact_count + 1, sizeof *facts);

	if (query >= 0)
		await_input(query, launch->started_ms + launch->timeout_ms / 2);
	bool has_record = __atomic_load_n(&shared->has_record, __ATOMIC_ACQUIRE);
	if (!facts || asprintf(&facts[launch->fact_count], "record=%s", has_record ? shared->record : "") < 0)
		die("out of memory");
	return memcpy(facts, launch->facts, launch->fact_count * sizeof *facts);
}

void server_run(const struct launch *launch, const int *channels, struct shared *page, const char *library)
{
	shared = page;
	end_with(channels[LIFELINE]);
	prctl(PR_SET_NAME, "shardguard");
	catch_signals(launch->timeout_ms);
	set_alarm(launch->timeout_ms);
	become_user(launch);

	const struct policy *policy = server_load(library, POLICY_SYMBOL_NAME);
	if (!policy)
		die("cannot load the Python interpreter: %s; run `shardguard check`", dlerror());
	const struct warming *warming = server_load(library, WARMING_SYMBOL_NAME); /* 0.1.0's has none */
	if (warming)
		check(warming->prepare(library));
	check(policy->start(library, launch->fact_count + 1, with_record(launch, channels[QUERY]), launch->word_count,
			    launch->words));

	for (uint32_t served = 0; served < launch->tasks; served++) {
		char byte;
		int task;

		set_alarm(0); /* a task may be long in coming: another plugin may be fetching its container */
		receive_fds(channels[TASKS], &byte, 1, &task, 1);
		if (task < 0) /* slurmstepd and its tasks have gone */
			break;
		set_alarm(launch->timeout_ms);
		check(policy->answer(task));
		close(task);
	}
	_exit(0);
}
