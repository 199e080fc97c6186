/* For the benchmark. It prints nanoseconds.
 *
 *     timing calls LIVE          an allocate-and-free pair beside LIVE allocations: after a sleep, at an ordinary
 *                                rate, and in a tight loop; and a kernel launch. Each bare, and then guarded
 *     timing sibling             another process of the job: 20 pairs a second, until its input ends
 *     timing spawn VARIABLE...   the median start of /bin/true, and the median of what these variables add
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BATCHES = 20, MANY = 10000, SPAWNS = 1500, BYTES = 4096 };
enum { BURST = 10, BURSTS = 41, MICROSECONDS_PER_PAIR = 2500, SIBLING_PAUSE_MILLISECONDS = 50 };
typedef uint64_t word;
typedef int function(word, word);

static double now(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static function *find(const char *name)
{
	int (*ask)(const char *, function **, int, word, int *) =
		dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
	function *found = NULL;
	ask(name, &found, 12000, 0, NULL);
	return found;
}

/* The simulated driver's own function. */
static function *find_bare(const char *symbol)
{
	function *(*ask)(const char *) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "simgpu_export");
	return ask(symbol);
}

/* The two take turns in one process, so that other load affects both alike. */
enum { BARE, GUARDED };
static struct calls {
	function *allocate, *release, *launch;
} sides[2];

static int pair(const struct calls *side)
{
	word address;
	return side->allocate((word)&address, BYTES) || side->release(address, 0);
}

static int launch(const struct calls *side)
{
	return side->launch(0, 0);
}

static void start_cuda(int live)
{
	word context, address;
	pthread_t thread; /* a real CUDA process has threads, and libc is faster without */
	pthread_create(&thread, NULL, (void *)pause, NULL);
	sides[BARE] = (struct calls){find_bare("cuMemAlloc_v2"), find_bare("cuMemFree_v2"), find_bare("cuLaunchKernel")};
	sides[GUARDED] = (struct calls){find("cuMemAlloc"), find("cuMemFree"), find("cuLaunchKernel")};
	if (find("cuInit")(0, 0) || find("cuDevicePrimaryCtxRetain")((word)&context, 0) ||
	    find("cuCtxSetCurrent")(context, 0))
		abort();
	for (int i = 0; i < live; i++)
		if (sides[GUARDED].allocate((word)&address, BYTES))
			abort();
}

static void print_median(double *times, size_t count)
{
	qsort(times, count, sizeof *times, compare);
	printf("%f ", times[count / 2]);
}

/* 400 pairs a second for each side, in bursts with sleep between. Each is timed alone, with the clock's own
 * cost. The first of a burst finds the processor's caches cold. */
static void time_paced(void)
{
	static double first[2][BURSTS], later[2][BURSTS * (BURST - 1)];
	for (int i = 0; i < 2 * BURSTS; i++) {
		usleep(BURST * MICROSECONDS_PER_PAIR / 2);
		now(CLOCK_MONOTONIC);
		for (int j = 0; j < BURST; j++) {
			double start = now(CLOCK_MONOTONIC);
			if (pair(&sides[i % 2]))
				abort();
			double time = now(CLOCK_MONOTONIC) - start;
			*(j ? &later[i % 2][i / 2 * (BURST - 1) + j - 1] : &first[i % 2][i / 2]) = time;
		}
	}
	for (int side = BARE; side <= GUARDED; side++)
		print_median(first[side], BURSTS);
	for (int side = BARE; side <= GUARDED; side++)
		print_median(later[side], BURSTS * (BURST - 1));
}

static void time_tight(int call(const struct calls *))
{
	double best[2] = {1e18, 1e18};
	for (int batch = 0; batch < 2 * BATCHES; batch++) {
		double start = now(CLOCK_THREAD_CPUTIME_ID);
		for (int i = 0; i < MANY; i++)
			if (call(&sides[batch % 2]))
				abort();
		double each = (now(CLOCK_THREAD_CPUTIME_ID) - start) / MANY;
		best[batch % 2] = each < best[batch % 2] ? each : best[batch % 2];
	}
	printf("%f %f ", best[BARE], best[GUARDED]);
}

static void time_calls(int live)
{
	start_cuda(live);
	time_paced();
	time_tight(pair);
	time_tight(launch);
}

static void be_sibling(void)
{
	start_cuda(1);
	puts("started");
	fflush(stdout);
	while (!poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, SIBLING_PAUSE_MILLISECONDS))
		if (pair(&sides[GUARDED]))
			abort();
}

static double spawn(char **environment)
{
	pid_t child;
	struct rusage usage;
	if (posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environment))
		abort();
	wait4(child, NULL, 0, &usage);
	timeradd(&usage.ru_utime, &usage.ru_stime, &usage.ru_utime);
	return (double)usage.ru_utime.tv_sec * 1e9 + (double)usage.ru_utime.tv_usec * 1e3;
}

static void time_spawns(char **variables)
{
	static double bare[SPAWNS], added[SPAWNS];
	for (int i = 0; i < SPAWNS; i++) {
		bare[i] = spawn((char *[]){NULL});
		added[i] = spawn(variables) - bare[i];
	}
	print_median(bare, SPAWNS);
	print_median(added, SPAWNS);
}

int main(int count, char **arguments)
{
	if (count == 3 && !strcmp(arguments[1], "calls"))
		time_calls(atoi(arguments[2]));
	else if (count == 2 && !strcmp(arguments[1], "sibling"))
		be_sibling();
	else
		time_spawns(arguments + 2);
}
