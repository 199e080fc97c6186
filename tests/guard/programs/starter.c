/* starter WAY [NAME=VALUE...] -- PROGRAM ARGUMENT   starts a program in one of libc's ways, with just these variables.
 *
 * The exit status is the program's, or 100 and the error number. A way may begin with "small-stack-". The way
 * "leaks" is many a vfork, after which the status says whether memory has grown. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int execveat(int folder, const char *path, char *const argv[], char *const env[], int flags) __attribute__((weak));

static char *way, **env, **argv, line[4096];

static int exit_status(int status)
{
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static int wait_for(int error)
{
	int status;
	return error ? 100 + error : wait(&status) < 0 ? 99 : exit_status(status);
}

static int by_vfork(void)
{
	if (!vfork()) {
		execve(argv[0], argv, env);
		_exit(100 + errno);
	}
	return wait_for(0);
}

static long pages(void)
{
	char text[64] = "";
	int fd = open("/proc/self/statm", O_RDONLY);
	return read(fd, text, sizeof text - 1) > 0 && !close(fd) ? atol(text) : -1;
}

static int start(void)
{
	const char *name = strrchr(argv[0], '/') + 1;
	pid_t child;
	environ = env;
#define WAY(text) if (!strcmp(way, text))
	WAY("execve") execve(argv[0], argv, env);
	WAY("no-environment") execve(argv[0], argv, (char **)atol("0"));
	WAY("execv") execv(argv[0], argv);
	WAY("execvp") execvp(name, argv);
	WAY("execvpe") execvpe(name, argv, env);
	WAY("execl") execl(argv[0], argv[0], argv[1], NULL);
	WAY("execlp") execlp(name, name, argv[1], NULL);
	WAY("execle") execle(argv[0], argv[0], argv[1], NULL, env);
	WAY("fexecve") fexecve(open(argv[0], O_RDONLY), argv, env);
	WAY("execveat") execveat(AT_FDCWD, argv[0], argv, env, 0);
	WAY("vfork") return by_vfork();
	WAY("posix_spawn") return wait_for(posix_spawn(&child, argv[0], NULL, NULL, argv, env));
	WAY("posix_spawnp") return wait_for(posix_spawnp(&child, name, NULL, NULL, argv, env));
	WAY("system") return exit_status(system(line));
	WAY("libc-handle") return exit_status(((int (*)(char *))dlsym(dlopen("libc.so.6", RTLD_NOW), "system"))(line));
	WAY("popen") {
		FILE *output = popen(line, "r");
		for (int c; (c = getc(output)) != EOF;)
			putchar(c);
		return exit_status(pclose(output));
	}
	WAY("leaks") {
		long before = (by_vfork(), pages());
		for (int i = 0; i < 100; i++)
			by_vfork();
		return pages() != before;
	}
	return 100 + errno;
}

static void *on_thread(void *status)
{
	*(int *)status = start();
	return NULL;
}

int main(int count, char **words)
{
	way = words[1], env = words + 2, argv = words + count - 2;
	argv[-1] = NULL;
	snprintf(line, sizeof line, "%s %s", argv[0], argv[1]);
	if (strncmp(way, "small-stack-", 12))
		return start();
	way += 12;
	int status;
	pthread_t thread;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 32 << 10);
	return pthread_create(&thread, &attributes, on_thread, &status) || pthread_join(thread, NULL) ? 99 : status;
}
