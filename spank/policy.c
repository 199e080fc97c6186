/*
 * A policy process: one at a step's start on each node, and one at its end. It is the agent's waiting child,
 * or else a fork of slurmstepd. It starts as root; shardguard/launch/process.py does its work. Whatever goes
 * wrong in it, a task sees only a closed socket and the shared page.
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "policy.h"

static struct shared *shared;
static pid_t own_pid, warm_parent;

/* Differs between two installations, and after one was replaced. shardguard/agent/warm.py has the same. */
bool policy_identity(char *identity, const char *library)
{
	struct stat policy;

	snprintf(identity, LONGEST_IDENTITY, "%s/policy.so", library);
	if (stat(identity, &policy) != 0)
		return false;
	snprintf(identity, LONGEST_IDENTITY, "%s %llu %lld", library, (unsigned long long)policy.st_ino,
		 policy.st_mtim.tv_sec * 1000000000LL + policy.st_mtim.tv_nsec);
	return true;
}

/* Gives NULL with dlerror() set. By its name, the agent's child gets the copy that its parent has loaded. */
const struct policy *policy_load(const char *library)
{
	char path[PATH_MAX + 16];

	snprintf(path, sizeof path, "%s/policy.so", library);
	/* Global, or Python's extension modules cannot find libpython's symbols. */
	void *loaded = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
	return loaded ? dlsym(loaded, POLICY_SYMBOL_NAME) : NULL;
}

/*
 * A crash says so, and leaves no core file of slurmstepd's memory. The child that asks Slurm just ends.
 * The warm policy's next child would crash too, so that is ended, which only root can do. The agent starts another.
 */
static void on_signal(int number)
{
	if (getpid() == own_pid && number == SIGALRM)
		shared->timed_out = 1;
	else if (getpid() == own_pid)
		strcpy(shared->last_words, "the policy crashed");
	if (number != SIGALRM && warm_parent && getppid() == warm_parent)
		kill(warm_parent, SIGKILL);
	_exit(1);
}

/* The kernel kills this process and its children, however stuck, when the other end of `lifeline` is shut. */
static void end_with(int lifeline)
{
	if (fcntl(lifeline, F_SETOWN, -own_pid) == 0 && fcntl(lifeline, F_SETSIG, SIGKILL) == 0)
		fcntl(lifeline, F_SETFL, O_ASYNC);
}

/* The caller leads a process group. Only the warm policy's child has a `library` and a `parent`. */
void policy_run(const char *library, const char *facts, size_t length, const int *channels, struct shared *page,
		pid_t parent)
{
	static const int fatal[] = { SIGALRM, SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE };

	shared = page;
	own_pid = getpid();
	warm_parent = parent;
	end_with(channels[LIFELINE]);
	library = library ?: library_dir(); /* only now, since its file server may be dead */
	prctl(PR_SET_NAME, "shardguard");
	for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
		signal(fatal[i], on_signal);

	const struct policy *policy = policy_load(library);
	const char *failure = policy ? policy->serve(library, facts, length, channels) : NULL;

	if (!policy)
		snprintf(page->last_words, sizeof page->last_words,
			 "cannot load the Python interpreter: %s; run `shardguard check`", dlerror());
	else if (failure)
		snprintf(page->last_words, sizeof page->last_words, "%s", failure);
	_exit(!policy || failure); /* only this closes TASKS: Slurm sleeps a second if a fork is still in its cgroup */
}
