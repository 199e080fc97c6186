/*
 * slurmd: execute the agent's supervisor, shardguard/agent/supervisor.py. No job has any part in this.
 *
 * The supervisor's input is a pipe whose other end slurmd keeps, also through the fork by which it becomes
 * a daemon. The input ends when slurmd exits, or executes itself anew to reconfigure.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "plugin.h"

#define MOST_WORDS 256

static _Noreturn void execute(char *supervisor, const char *state_dir, int life)
{
	char slurmd[PATH_MAX] = "";
	char *command[MOST_WORDS + 1] = { PYTHON, "-I", "-S", "-B", supervisor, (char *)state_dir, slurmd };
	FILE *own = fopen("/proc/self/cmdline", "re");

	/* slurmd's arguments follow. No SPANK item tells of -N, or of a dynamic node's --conf. */
	for (int next = 7; own && next < MOST_WORDS; next++)
		if (getdelim(&command[next], &(size_t){ 0 }, '\0', own) <= 0) {
			command[next] = NULL;
			break;
		}
	/* It keeps slurmd's standard error until it runs, so that a Python that cannot start says why. */
	leave_slurm((int[]){ life, STDERR_FILENO }, 2);
	if (readlink("/proc/self/exe", slurmd, sizeof slurmd - 1) > 0 && dup2(life, STDIN_FILENO) == STDIN_FILENO &&
	    fcntl(STDIN_FILENO, F_SETFD, 0) == 0)
		execv(PYTHON, command);
	perror("shardguard: cannot start the agent with " PYTHON);
	_exit(1);
}

void slurmd_start_agent(const struct config *config)
{
	char supervisor[PATH_MAX + 64];
	int life[2] = { -1, -1 };
	pid_t child = -1;

	snprintf(supervisor, sizeof supervisor, "%s/python/shardguard/agent/supervisor.py", library_dir());
	if (access(PYTHON, X_OK) == 0 && access(supervisor, R_OK) == 0 && pipe2(life, O_CLOEXEC) == 0)
		child = fork_detached();
	if (child == 0)
		execute(supervisor, config->state_dir, life[0]);
	if (child < 0)
		slurm_error("shardguard: cannot start the agent with " PYTHON " %s: %s", supervisor, strerror(errno));
	close_fd(&life[0]);
}
