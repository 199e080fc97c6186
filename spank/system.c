/* What the contexts need of the system: where we are installed, the time, and a process apart from Slurm. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "policy.h"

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

const char *own_cgroups(void)
{
	static char text[8192];
	int fd = open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? -1 : read(fd, text, sizeof text - 1);

	close_fd(&fd);
	text[length < 0 ? 0 : length] = '\0';
	return text;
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
void leave_slurm(const int *keep, int count)
{
	int null = open("/dev/null", O_RDWR);
	DIR *open_fds = opendir("/proc/self/fd");
	sigset_t none;

	if (null < 0 || !open_fds || chdir("/") != 0)
		_exit(1);
	for (struct dirent *entry; (entry = readdir(open_fds));) {
		int fd = entry->d_name[0] == '.' ? -1 : atoi(entry->d_name);
		bool stays = fd < 0 || fd == null || fd == dirfd(open_fds);

		for (int i = 0; i < count; i++)
			stays |= fd == keep[i];
		if (!stays)
			dup3(null, fd, fd > STDERR_FILENO ? O_CLOEXEC : 0);
	}
	closedir(open_fds);
	setsid();

	for (int number = 1; number < NSIG; number++)
		signal(number, number == SIGPIPE ? SIG_IGN : SIG_DFL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
}

void close_fd(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

/* Whether `fd` has input, or has ended, by the deadline. */
bool await_input(int fd, long long deadline_ms)
{
	for (;;) {
		long long left = deadline_ms - now_ms();
		int ready = poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, left > INT_MAX ? -1 : left > 0 ? left : 0);

		if (ready >= 0 || errno != EINTR)
			return ready > 0;
	}
}

bool peer_is_us(int fd)
{
	struct ucred peer;
	socklen_t size = sizeof peer;

	return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/* Never blocks. It sends up to CHANNELS descriptors. */
ssize_t send_fds(int fd, const void *data, size_t length, const int *fds, int count)
{
	size_t size = count * sizeof *fds;
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(CHANNELS * sizeof(int))];
	} control = { .space = { 0 } };
	struct msghdr message = {
		.msg_iov = &(struct iovec){ (void *)data, length }, .msg_iovlen = 1,
		.msg_control = &control, .msg_controllen = CMSG_SPACE(size),
	};

	control.header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET,
					   .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(&control.header), fds, size);
	return sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}
