/* STATE_DIR/NODE/launches: the counters that shardguard/node/launches.py names. A failure loses a count. */
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "plugin.h"

#define SLOTS 64
#define SIZE (SLOTS * sizeof(uint32_t))

static uint32_t *counts;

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
