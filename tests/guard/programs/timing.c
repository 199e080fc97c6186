/* For the benchmark. It prints nanoseconds of processor time.
 *
 *     timing calls LIVE          an allocate-and-free pair beside LIVE allocations, early in a second and in
 *                                a tight loop; and a kernel launch
 *     timing spawn VARIABLE...   the median start of /bin/true, and the median of what these variables add
 */
#define _GNU_SOURCE
#include <dlfcn.h>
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

enum { BATCHES = 20, FEW = 20, MANY = 10000, SPAWNS = 1500, BYTES = 4096 };
typedef uint64_t word;
typedef int function(word, word);

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static function *find(const char *name)
{
	int (*ask)(const char *, function **, int, word, int *) =
		dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
	function *found = NULL;
	ask(name, &found, 12000, 0, NULL);
	return found;
}

#define BEST(count, calls)                                                            \
	({                                                                            \
		double best = 1e18;                                                   \
		for (int batch = 0; batch < BATCHES; batch++) {                       \
			double start = now();                                         \
			for (int i = 0; i < count; i++)                               \
				if (calls)                                            \
					abort();                                      \
			double each = (now() - start) / count;                        \
			best = each < best ? each : best;                             \
		}                                                                     \
		best;                                                                 \
	})

static void time_calls(int live)
{
	function *allocate = find("cuMemAlloc"), *release = find("cuMemFree"), *launch = find("cuLaunchKernel");
	word context, address, addresses[live];
	pthread_t thread; /* a real CUDA process has threads, and libc is faster without */
	pthread_create(&thread, NULL, (void *)pause, NULL);
	if (find("cuInit")(0, 0) || find("cuDevicePrimaryCtxRetain")((word)&context, 0) ||
	    find("cuCtxSetCurrent")(context, 0))
		abort();
	double early = BEST(FEW, allocate((word)&address, BYTES) || release(address, 0));
	for (int i = 0; i < live; i++)
		if (allocate((word)&addresses[i], BYTES))
			abort();
	double pair = BEST(MANY, allocate((word)&address, BYTES) || release(address, 0));
	printf("%f %f %f\n", early, pair, BEST(MANY, launch(0, 0)));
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

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void time_spawns(char **variables)
{
	static double bare[SPAWNS], added[SPAWNS];
	for (int i = 0; i < SPAWNS; i++) {
		bare[i] = spawn((char *[]){NULL});
		added[i] = spawn(variables) - bare[i];
	}
	qsort(bare, SPAWNS, sizeof *bare, compare);
	qsort(added, SPAWNS, sizeof *added, compare);
	printf("%f %f\n", bare[SPAWNS / 2], added[SPAWNS / 2]);
}

int main(int count, char **arguments)
{
	if (count == 3 && !strcmp(arguments[1], "calls"))
		time_calls(atoi(arguments[2]));
	else
		time_spawns(arguments + 2);
}
