/* Starts ./probe.py once in each of the ways that its arguments name, after clearing the environment
 * of all but the user's own two variables. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define PROBE "./probe.py"
#define PYTHON "/usr/bin/python3"
enum { SMALL_STACK = 32 << 10, LONG_VARIABLE = 60000, MANY_VARIABLES = 6000 };

static char *arguments[] = {PROBE, NULL}, *with_python[] = {PYTHON, PROBE, NULL};
static char *own[] = {"LD_PRELOAD=./libown.so", "PYTHONPATH=/own", NULL};

static void wait_for(pid_t child)
{
	int status;
	if (waitpid(child, &status, 0) != child || status)
		exit(1);
}

static void *spawn(void *environment)
{
	pid_t child;
	if (posix_spawn(&child, PROBE, NULL, NULL, arguments, environment))
		exit(1);
	wait_for(child);
	return NULL;
}

static void *vfork_and_exec(void *environment)
{
	pid_t child = vfork();
	if (!child) {
		execve(PROBE, arguments, environment);
		_exit(1);
	}
	wait_for(child);
	return NULL;
}

static void exec_in_handler(int number)
{
	(void)number;
	execve(PROBE, arguments, own);
}

/* Neither the long variable nor the array of variables would fit on the thread's stack. */
static void on_small_stack(void *(*start)(void *))
{
	static char path[LONG_VARIABLE] = "PYTHONPATH=/own", names[MANY_VARIABLES][16], *large[MANY_VARIABLES + 3];
	while (strlen(path) + sizeof ":/own" < sizeof path)
		strcat(path, ":/own");
	large[0] = own[0];
	large[1] = path;
	for (int i = 0; i < MANY_VARIABLES; i++) {
		sprintf(names[i], "V%d=1", i);
		large[i + 2] = names[i];
	}
	pthread_t thread;
	pthread_attr_t attributes;
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, SMALL_STACK);
	if (pthread_create(&thread, &attributes, start, large) || pthread_join(thread, NULL))
		exit(1);
}

#define WAY(name) if (!strcmp(way, name))

static void replace_process(const char *way)
{
	WAY("execv") execv(PROBE, arguments);
	WAY("execvp") execvp(PROBE, arguments);
	WAY("execl") execl(PROBE, PROBE, NULL);
	WAY("execlp") execlp(PROBE, PROBE, NULL);
	WAY("execve") execve(PROBE, arguments, own);
	WAY("execvpe") execvpe(PROBE, arguments, own);
	WAY("execle") execle(PROBE, PROBE, NULL, own);
	WAY("fexecve") fexecve(open(PYTHON, O_RDONLY), with_python, own);
	WAY("execveat") execveat(AT_FDCWD, PROBE, arguments, own, 0);
	WAY("null-environment") execve(PROBE, arguments, NULL);
	WAY("signal-handler") signal(SIGUSR1, exec_in_handler), raise(SIGUSR1);
	_exit(1);
}

static void copy_output(FILE *pipe)
{
	for (int byte; (byte = getc(pipe)) != EOF;)
		putchar(byte);
	if (pclose(pipe))
		exit(1);
}

static void launch(const char *way)
{
	pid_t child;
	if (!strcmp(way, "posix_spawn"))
		spawn(own);
	else if (!strcmp(way, "posix_spawnp"))
		wait_for(posix_spawnp(&child, PROBE, NULL, NULL, arguments, own) ? 0 : child);
	else if (!strcmp(way, "vfork"))
		vfork_and_exec(own);
	else if (!strcmp(way, "system"))
		printf("status %d\n", system(PROBE));
	else if (!strcmp(way, "popen"))
		copy_output(popen(PROBE, "r"));
	else if (!strcmp(way, "small-stack-spawn"))
		on_small_stack(spawn);
	else if (!strcmp(way, "small-stack-vfork"))
		on_small_stack(vfork_and_exec);
	else if ((child = fork()))
		wait_for(child);
	else
		replace_process(way);
}

int main(int count, char **ways)
{
	setvbuf(stdout, NULL, _IOLBF, 0);
	clearenv();
	putenv(own[0]);
	putenv(own[1]);
	for (int i = 1; i < count; i++) {
		launch(ways[i]);
		printf("after %s: %s %s\n", ways[i], getenv("LD_PRELOAD"), getenv("PYTHONPATH"));
	}
	return 0;
}
