/*
 * warm-policy: the part of the agent that has the policy loaded, and a forked child waiting for the next
 * step. That child becomes the step's policy process. shardguard/node/warm.py starts this program, as root.
 *
 *   warm-policy LIBRARY          serve the listening socket that is its input; print one line when ready
 *   warm-policy LIBRARY --try    run the policy once, on an invented step, and exit
 */
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "launch.h"

#define LISTENER STDIN_FILENO
/* The next child is forked this long after a step has taken one, so as not to compete with that launch. */
#define PAUSE_MS 40

static const struct warming *warming;
static const char *library;
static char identity[LONGEST_IDENTITY];

static bool step_is_waiting(int ms)
{
	return await_input(LISTENER, now_ms() + ms);
}

static _Noreturn void serve(int step)
{
	static _Alignas(8) char request[LONGEST_REQUEST + 1];
	int channels[CHANNELS] = { [TASKS] = step };
	struct launch launch;

	set_alarm(1000);
	ssize_t length = peer_is_us(step) ? receive_fds(step, request, sizeof request, channels + 1, CHANNELS - 1) : 0;
	if (length <= 0)
		_exit(0);

	bool understood = handoff_decode(request, length, identity, &launch) && channels[PAGE] >= 0;
	void *page = understood ? mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED,
				       channels[PAGE], 0)
				: MAP_FAILED;
	if (page == MAP_FAILED) {
		dprintf(step, "%c%s", REFUSED, identity);
		_exit(0);
	}
	/* From here on it is the step's, and outlives the agent. */
	prctl(PR_SET_PDEATHSIG, 0);
	setsid();
	if (write(step, &(char){ ACCEPTED }, 1) != 1)
		_exit(0); /* slurmstepd has stopped waiting, and embeds the interpreter */
	server_run(&launch, channels, page, library);
}

/* Closing `untaken` tells the parent to fork the next child. */
static _Noreturn void wait_for_step(pid_t parent, int untaken)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != parent)
		_exit(0);
	signal(SIGCHLD, SIG_DFL);
	if (!step_is_waiting(0))
		warming->rehearse(library); /* which copies the pages that the real run will write to */

	int step = accept4(LISTENER, NULL, NULL, SOCK_CLOEXEC);
	if (step < 0) {
		sleep(1);
		_exit(1);
	}
	dup2(STDOUT_FILENO, LISTENER); /* /dev/null: a job's user must hold nothing of the agent's */
	close(untaken);
	serve(step);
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

static const char *warm_up(void)
{
	const char *failure = NULL;

	/* Before it is loaded: if policy.so is replaced in between, every request is refused. */
	handoff_identity(identity, library);
	if (!(warming = server_load(library, WARMING_SYMBOL_NAME)))
		return dlerror();
	/* Python specializes its byte code over the first few runs. */
	for (int run = 0; run < 10 && !failure; run++)
		failure = warming->rehearse(library);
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

	const char *failure = warm_up();
	if (dprintf(STDOUT_FILENO, "%s\n", failure ? failure : "ready") < 0 || failure || count == 3)
		return failure != NULL;

	int null = open("/dev/null", O_RDWR | O_CLOEXEC);
	if (dup2(null, STDOUT_FILENO) < 0 || dup2(null, STDERR_FILENO) < 0)
		return 1;
	close(null);
	keep_a_child_waiting();
}
