/* What the contexts need of the system: where we are installed, the time, and a process apart from Slurm. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "plugin.h"

/* PREFIX/lib/shardguard: beside the plugin's folder, or, for a plugin copied elsewhere, as installed. */
const char *library_dir(void)
{
	static char found[PATH_MAX];
	char plugin[PATH_MAX], beside[PATH_MAX + 16];
	Dl_info self;

	if (dladdr(found, &self) && realpath(self.dli_fname, plugin)) {
		snprintf(beside, sizeof beside, "%s/../shardguard", dirname(plugin));
		if (realpath(beside, found))
			return found;
	}
	return LIBRARY_DIR;
}

/* The clock of Python's time.monotonic(). */
long long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Like fork(), but the new process is nobody's child here, and the parent gets 1 for its id. */
pid_t fork_detached(void)
{
	int status = 0;
	pid_t middle = fork();

	if (middle == 0) {
		pid_t last = fork();
		if (last != 0)
			_exit(last < 0 ? errno : 0);
		return 0;
	}
	if (middle < 0)
		return -1;
	while (waitpid(middle, &status, 0) < 0 && errno == EINTR)
		;
	errno = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
	return errno ? -1 : 1;
}

/*
 * Drops the daemon's descriptors, signal handling and working directory. Holding its pipes would delay the
 * step. They are pointed at /dev/null, not closed, so that Slurm's log cannot write into a reused number.
 */
void leave_slurm(int keep_fd, int also_keep_fd)
{
	int null = open("/dev/null", O_RDWR);
	DIR *open_fds = opendir("/proc/self/fd");
	sigset_t none;

	if (null < 0 || !open_fds || chdir("/") != 0)
		_exit(1);
	for (struct dirent *entry; (entry = readdir(open_fds));) {
		int fd = entry->d_name[0] == '.' ? -1 : atoi(entry->d_name);
		if (fd >= 0 && fd != keep_fd && fd != also_keep_fd && fd != null && fd != dirfd(open_fds))
			dup3(null, fd, fd > STDERR_FILENO ? O_CLOEXEC : 0);
	}
	closedir(open_fds);
	setsid();

	for (int number = 1; number < NSIG; number++)
		signal(number, number == SIGPIPE ? SIG_IGN : SIG_DFL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
}
