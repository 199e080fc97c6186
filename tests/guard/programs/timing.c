/* For the benchmark. It prints nanoseconds. instant_kernel.c must be preloaded after the library.
 *
 *     timing calls LIVE          beside LIVE allocations, a charge and its credit, and then a query of free memory:
 *                                after a sleep, at an ordinary rate, and in a tight loop. Then another device's
 *                                ioctl in a tight loop. Each bare, and then guarded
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

enum { BATCHES = 20, MANY = 10000, SPAWNS = 1500 };
enum { BURST = 10, BURSTS = 41, MICROSECONDS_PER_PAIR = 2500, SIBLING_PAUSE_MILLISECONDS = 50 };
enum { CLIENT = 1, DEVICE, SUBDEVICE, FIRST_HANDLE };
typedef int ioctl_fn(int, unsigned long, void *);
ioctl_fn ioctl;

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

/* The two take turns in one process, so that other load affects both alike. */
enum { BARE, GUARDED };
static ioctl_fn *volatile sides[2];

static int make(ioctl_fn *side, uint32_t parent, uint32_t handle, uint32_t class)
{
	uint64_t memory[16] = {[8] = 64 << 10};
	struct {
		uint32_t client, parent, handle, class;
		void *parameters;
		uint32_t unused[4], status, padding;
	} call = {CLIENT, parent, handle, class, .parameters = memory};
	return side(-1, 0xc030462b, &call) || call.status;
}

static int pair(ioctl_fn *side)
{
	return make(side, DEVICE, FIRST_HANDLE, 0x40) ||
	       side(-1, 0xc0104629, (uint32_t[4]){CLIENT, DEVICE, FIRST_HANDLE});
}

static int query(ioctl_fn *side)
{
	static uint32_t list[257] = {2, 0x16, 0, 9};
	struct {
		uint32_t client, handle, command, flags, *list, size, status;
	} call = {CLIENT, SUBDEVICE, 0x20801303, 0, list, sizeof list, 0};
	return side(-1, 0xc020462a, &call) || (side == sides[GUARDED] && list[2] >= 16 << 20);
}

static int foreign(ioctl_fn *side)
{
	return side(-1, 0x541b, NULL); /* FIONREAD */
}

static void open_gpu(int live)
{
	pthread_t thread; /* a real CUDA process has threads, and libc is faster without */
	pthread_create(&thread, NULL, (void *)pause, NULL);
	sides[BARE] = dlsym(RTLD_DEFAULT, "instant_ioctl");
	sides[GUARDED] = ioctl;
	make(ioctl, DEVICE, SUBDEVICE, 0x2080);
	for (int i = 1; i <= live; i++)
		if (make(ioctl, DEVICE, FIRST_HANDLE + (uint32_t)i, 0x40))
			abort();
}

static void print_median(double *times, size_t count)
{
	qsort(times, count, sizeof *times, compare);
	printf("%f ", times[count / 2]);
}

/* 400 calls a second for each side, in bursts with sleep between. Each is timed alone, with the clock's own
 * cost. The first of a burst finds the processor's caches cold. */
static void time_paced(int call(ioctl_fn *))
{
	static double first[2][BURSTS], later[2][BURSTS * (BURST - 1)];
	for (int i = 0; i < 2 * BURSTS; i++) {
		usleep(BURST * MICROSECONDS_PER_PAIR / 2);
		now(CLOCK_MONOTONIC);
		for (int j = 0; j < BURST; j++) {
			double start = now(CLOCK_MONOTONIC);
			if (call(sides[i % 2]))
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

static void time_tight(int call(ioctl_fn *))
{
	double best[2] = {1e18, 1e18};
	for (int batch = 0; batch < 2 * BATCHES; batch++) {
		double start = now(CLOCK_THREAD_CPUTIME_ID);
		for (int i = 0; i < MANY; i++)
			if (call(sides[batch % 2]))
				abort();
		double each = (now(CLOCK_THREAD_CPUTIME_ID) - start) / MANY;
		best[batch % 2] = each < best[batch % 2] ? each : best[batch % 2];
	}
	printf("%f %f ", best[BARE], best[GUARDED]);
}

static void time_calls(int live)
{
	open_gpu(live);
	time_paced(pair), time_tight(pair);
	time_paced(query), time_tight(query);
	time_tight(foreign);
}

static void be_sibling(void)
{
	open_gpu(MANY / 32);
	puts("started");
	fflush(stdout);
	while (!poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, SIBLING_PAUSE_MILLISECONDS))
		if (pair(sides[GUARDED]))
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
