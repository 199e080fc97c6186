/* STATE_DIR/NODE, and its counters, which must count a fault even where Python cannot run. */
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

#define FOLDER (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
#define SLOTS 64 /* shardguard/state/launches.py names them */
#define SIZE (SLOTS * sizeof(uint32_t))

static uint32_t *counts;

static bool is_ours_alone(int fd)
{
	struct stat status;
	return fstat(fd, &status) == 0 && (status.st_uid == 0 || status.st_uid == geteuid()) &&
	       !(status.st_mode & (S_IWGRP | S_IWOTH));
}

/* Opens a folder, and makes it if need be. It follows a link only where no user could have put one. */
static int enter(int parent, const char *name)
{
	int not_made = mkdirat(parent, name, 0755) == 0 ? 0 : errno;
	int fd = openat(parent, name, FOLDER | (is_ours_alone(parent) ? 0 : O_NOFOLLOW));

	if (!not_made && fd >= 0 && is_ours_alone(fd))
		fchmod(fd, 0755); /* whatever the umask */
	if (fd < 0 && not_made && not_made != EEXIST)
		errno = not_made; /* such as ENOSPC, which says more than ENOENT */
	return fd;
}

int node_dir_open(const char *state_dir, const char *node)
{
	char path[PATH_MAX], *rest;
	int fd = open("/", FOLDER);

	snprintf(path, sizeof path, "%s/%s", state_dir, node);
	for (char *name = strtok_r(path, "/", &rest); name && fd >= 0; name = strtok_r(NULL, "/", &rest)) {
		int parent = fd;
		fd = enter(parent, name);
		close(parent);
	}
	if (fd >= 0 && !is_ours_alone(fd)) {
		close_fd(&fd);
		errno = EPERM;
	}
	return fd;
}

/* Root maps the file. A task counts before it is executed, and so loses the mapping before a job's code runs. */
void counts_open(int node_fd)
{
	int fd = openat(node_fd, "launches", O_CREAT | O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
	struct stat status;

	if (fd < 0)
		return;
	if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
	    (status.st_size >= (off_t)SIZE || (fchmod(fd, 0644) == 0 && ftruncate(fd, SIZE) == 0))) {
		void *mapped = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		counts = mapped == MAP_FAILED ? NULL : mapped;
	}
	close(fd);
}

/* Writing to a truncated file's page, or on a full disk, raises SIGBUS. FUTEX_WAKE_OP returns EFAULT instead. */
void count_launch(unsigned slot)
{
	if (counts && slot < SLOTS)
		syscall(SYS_futex, counts + slot, FUTEX_WAKE_OP, 0, NULL, counts + slot,
			FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0));
}
