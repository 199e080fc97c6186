/* Lines on the program's standard error. */
#include <signal.h>

#include "base.h"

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
