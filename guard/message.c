#include "message.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "speed.h"

/* A standard error that is a broken pipe, or a file at its size limit, must not kill the program. */
static void write_harmlessly(const char *line, size_t length)
{
	const uint64_t broken_pipe = 1ull << (SIGPIPE - 1), too_large = 1ull << (SIGXFSZ - 1);
	uint64_t both = broken_pipe | too_large, earlier_mask, pending;
	syscall(SYS_rt_sigprocmask, SIG_BLOCK, &both, &earlier_mask, sizeof both);
	syscall(SYS_rt_sigpending, &pending, sizeof pending);
	if (syscall(SYS_write, STDERR_FILENO, line, length) < 0) {
		uint64_t raised = (errno == EPIPE ? broken_pipe : errno == EFBIG ? too_large : 0) & ~pending;
		syscall(SYS_rt_sigtimedwait, &raised, NULL, &(struct timespec){0}, sizeof raised);
	}
	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &earlier_mask, NULL, sizeof earlier_mask);
}

COLD void say(const char *format, ...)
{
	char line[640] = "shardguard: ";
	size_t length = strlen(line);
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(line + length, sizeof line - length, format, arguments);
	va_end(arguments);
	/* What is quoted from a job's variables cannot begin a line of its own. */
	for (; line[length]; length++)
		if ((unsigned char)line[length] < ' ' || line[length] == 0x7f)
			line[length] = '?';
	line[length++] = '\n';
	write_harmlessly(line, length);
}

struct size_text size_text(uint64_t bytes)
{
	struct size_text size;
	int shift = bytes >> 30 ? 30 : bytes >> 20 ? 20 : 0;
	const char *unit = shift == 30 ? "GiB" : shift == 20 ? "MiB" : "bytes";
	uint64_t whole = bytes >> shift, tenths = (bytes - (whole << shift)) * 10 >> shift;
	if (tenths)
		snprintf(size.text, sizeof size.text, "%" PRIu64 ".%" PRIu64 " %s", whole, tenths, unit);
	else
		snprintf(size.text, sizeof size.text, "%" PRIu64 " %s", whole, unit);
	return size;
}
