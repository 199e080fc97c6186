/* A CUDA program that does what the test tells it, one line for one line. tests/guard/probe.py drives it.
 *
 *     ADDRESS ARGUMENT...   calls a function. An argument is a number, or x and the bytes of a buffer in hex.
 *                           The answer is the result, and then each buffer as the call left it.
 *     NAME                  gives the address of a function that this program has, or was linked with.
 *
 * With LINKED it is linked with the driver, and otherwise it has to load it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "libcuda.h"

enum { ARGUMENTS = 8, BUFFER = 512 };
typedef word function(word, word, word, word, word, word, word, word);

#ifdef OWN_ASAN_OPTIONS
const char *__asan_default_options(void)
{
	return "protect_shadow_gap=0"; /* as CUDA needs */
}
#endif

/* dlsym as this program sees it: the call is not a jump, so the caller is here. */
static void *look_up(void *handle, const char *name)
{
	void *volatile found = dlsym(handle, name);
	return found;
}

static void copy_error(char text[BUFFER])
{
	snprintf(text, BUFFER, "%s", dlerror() ?: "");
}

/* For simgpu_interfere: the call that comes after `skip` more fails, stops the process, or takes its time. */
enum { STOP = -1 };
static char chosen_call[BUFFER];
static _Atomic int skip = -1, outcome, milliseconds;

static int interfere(const char *call)
{
	if (skip < 0 || strncmp(call, chosen_call, strlen(chosen_call)) || skip-- != 0)
		return 0;
	usleep((unsigned)milliseconds * 1000);
	return outcome == STOP ? raise(SIGSTOP) : outcome;
}

static void choose_call(const char *prefix, int to_skip, int result, int delay)
{
	strcpy(chosen_call, prefix);
	outcome = result;
	milliseconds = delay;
	skip = to_skip;
}

static int has_struck(void)
{
	return skip < 0;
}

/* The child takes over the conversation until it ends. */
static int fork_and_wait(void)
{
	int status = 0;
	pid_t child = fork();
	if (child > 0)
		waitpid(child, &status, 0);
	return child ? status : getpid();
}

static void become_cat(void)
{
	execve("/bin/cat", (char *[]){"cat", NULL}, (char *[]){NULL});
}

/* A call on a thread of its own, whose first argument is a place for a result. */
static word pending[2], thread_context;
static int (*set_current)(word);

static void give_threads_context(int function(word), word context)
{
	set_current = function;
	thread_context = context;
}

static void *call_pending(void *address)
{
	word out;
	if (set_current)
		set_current(thread_context);
	return (void *)((function *)address)((word)&out, pending[0], pending[1], 0, 0, 0, 0, 0);
}

static pthread_t begin_call(void *address, word second, word third)
{
	pthread_t thread;
	if (pending[0] != second || pending[1] != third) /* so that equal calls may overlap */
		pending[0] = second, pending[1] = third;
	pthread_create(&thread, NULL, call_pending, address);
	return thread;
}

static int end_call(pthread_t thread)
{
	void *result;
	pthread_join(thread, &result);
	return (int)(word)result;
}

/* An atfork handler of the program's, which waits for a thread that frees GPU memory. */
static int (*free_function)(word);
static word address_to_free;

static void *free_chosen(void *unused)
{
	free_function(address_to_free);
	return unused;
}

static void join_freeing_thread(void)
{
	pthread_t thread;
	pthread_create(&thread, NULL, free_chosen, NULL);
	pthread_join(thread, NULL);
}

static int register_at_fork(void)
{
	return pthread_atfork(join_freeing_thread, NULL, NULL);
}

static void free_at_fork(int release(word), word address)
{
	free_function = release;
	address_to_free = address;
}

/* Allocates and frees, and gives how often it was granted. With fewer than 0 rounds it never ends. */
static long cycle(int allocate(word *, size_t), int release(word), size_t bytes, long rounds)
{
	long granted = 0;
	for (word address; rounds--;)
		granted += !allocate(&address, bytes) && !release(address);
	return granted;
}

static int errno_after(function *callee, word a, word b, word c)
{
	errno = 0;
	callee(a, b, c, 0, 0, 0, 0, 0);
	return errno;
}

int churn(void *context, int threads, long rounds, size_t largest, unsigned seed, int ways_left_out);

#define NAMED(name) {#name, (void *)name},
#ifdef LINKED
#define DECLARED(name, suffix, ...) void name##suffix(void);
#define LISTED(name, suffix, ...) {#name #suffix, (void *)name##suffix},
HOOKS(DECLARED)
#else
#define LISTED(...)
#endif

static const struct {
	const char *name;
	void *address;
} functions[] = {HOOKS(LISTED) NAMED(dlopen) NAMED(copy_error) NAMED(look_up) NAMED(interfere) NAMED(choose_call)
		 NAMED(fork_and_wait) NAMED(become_cat) NAMED(begin_call) NAMED(end_call)
		 NAMED(register_at_fork) NAMED(free_at_fork) NAMED(has_struck)
		 NAMED(give_threads_context) NAMED(cycle) NAMED(errno_after) NAMED(churn)};

static void tell_address(const char *name)
{
	void *address = NULL;
	for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
		if (!strcmp(functions[i].name, name))
			address = functions[i].address;
	printf("%" PRIuPTR "\n", (uintptr_t)address);
}

static void call(char *line)
{
	static _Alignas(16) unsigned char buffers[ARGUMENTS][BUFFER];
	size_t lengths[ARGUMENTS] = {0};
	word values[ARGUMENTS] = {0};
	function *callee = (function *)strtoull(strtok(line, " "), NULL, 10);
	char *text;
	for (int i = 0; i < ARGUMENTS && (text = strtok(NULL, " ")); i++) {
		values[i] = *text == 'x' ? (word)buffers[i] : strtoull(text, NULL, 10);
		for (char *hex = text + 1; *text == 'x' && *hex; hex += 2)
			buffers[i][lengths[i]++] = (unsigned char)strtoul((char[]){hex[0], hex[1], 0}, NULL, 16);
	}
	printf("%" PRIu64,
	       callee(values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7]));
	for (int i = 0; i < ARGUMENTS; i++)
		for (size_t j = 0; j < lengths[i]; j++)
			printf(j ? "%02x" : " %02x", buffers[i][j]);
	putchar('\n');
}

int main(void)
{
	static char line[ARGUMENTS * (2 * BUFFER + 2)];
	while (fgets(line, sizeof line, stdin)) {
		line[strcspn(line, "\n")] = '\0';
		if (*line >= '0' && *line <= '9')
			call(line);
		else
			tell_address(line);
		fflush(stdout);
	}
	return 0;
}
