#include "processes.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

uint32_t own_pid_namespace(void)
{
	struct stat file;
	return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/pid", &file, 0) ? 0 : (uint32_t)file.st_ino;
}

bool maps_removed_file(uint32_t pid, const char *path_end)
{
	char name[32], wanted[512], text[4096];
	snprintf(name, sizeof name, "/proc/%u/maps", pid);
	size_t length = (size_t)snprintf(wanted, sizeof wanted, "%s (deleted)\n", path_end), kept = 0;
	int fd = length < sizeof wanted ? (int)syscall(SYS_openat, AT_FDCWD, name, O_RDONLY | O_CLOEXEC) : -1;
	if (fd < 0)
		return false;
	bool found = false;
	for (long got; !found && (got = syscall(SYS_read, fd, text + kept, sizeof text - kept)) > 0;) {
		size_t filled = kept + (size_t)got;
		found = memmem(text, filled, wanted, length);
		kept = filled < length ? filled : length; /* a line may span two reads */
		memmove(text, text + filled - kept, kept);
	}
	syscall(SYS_close, fd);
	return found;
}
