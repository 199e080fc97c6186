/* A CUDA program for the demo, on the driver API. It knows nothing of shardguard or of the simulator.
 *
 *     take-gpu-memory [--hold] [--block MIB] [MIB]
 *
 * It prints the first GPU's size, then takes memory in blocks until it has MIB or is refused. With --hold it
 * keeps the memory until its input ends. The exit status is 0 if it got MIB, 1 if it was refused, and else 2. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <getopt.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { REFUSED = 1, FAILED = 2 };
enum { CUDA_ERROR_OUT_OF_MEMORY = 2, DEFAULT_BLOCK_MIB = 128, MOST_MIB = 1 << 30 };

static void *driver;

#define FAIL(...) (fprintf(stderr, "take-gpu-memory: " __VA_ARGS__), fputc('\n', stderr), exit(FAILED))
#define USAGE "usage: take-gpu-memory [--hold] [--block MIB] [MIB]"

/* False where the GPU is out of memory. */
static bool call(const char *name, uintptr_t first, uintptr_t second, uintptr_t third)
{
	int (*function)(uintptr_t, uintptr_t, uintptr_t) = dlsym(driver, name);
	if (!function)
		FAIL("the driver has no %s", name);
	int error = function(first, second, third);
	if (error && error != CUDA_ERROR_OUT_OF_MEMORY)
		FAIL("%s gave error %d", name, error);
	return !error;
}
#define CUDA(name, first, second, third) call(#name, (uintptr_t)(first), (uintptr_t)(second), (uintptr_t)(third))

static size_t read_mib(const char *text)
{
	char *end;
	long mib = strtol(text, &end, 10);
	if (*end || mib <= 0 || mib > MOST_MIB)
		FAIL("'%s' is not a count of MiB; " USAGE, text);
	return (size_t)mib;
}

/* Gives the MiB that it got. */
static size_t take(size_t wanted, size_t block)
{
	void *context;
	size_t taken = 0;
	if (!CUDA(cuDevicePrimaryCtxRetain, &context, 0, 0) || !CUDA(cuCtxSetCurrent, context, 0, 0))
		return 0;
	while (taken < wanted) {
		uint64_t address;
		size_t mib = wanted - taken < block ? wanted - taken : block;
		if (!CUDA(cuMemAlloc_v2, &address, mib << 20, 0))
			break;
		taken += mib;
	}
	return taken;
}

int main(int count, char **arguments)
{
	static const struct option options[] = {
		{"hold", no_argument, NULL, 'h'},
		{"block", required_argument, NULL, 'b'},
		{0},
	};
	size_t block = DEFAULT_BLOCK_MIB, total = 0;
	bool hold = false;
	for (int option; (option = getopt_long(count, arguments, "", options, NULL)) != -1;) {
		if (option == '?')
			FAIL(USAGE);
		hold |= option == 'h';
		block = option == 'b' ? read_mib(optarg) : block;
	}
	if (count - optind > 1)
		FAIL(USAGE);
	size_t wanted = optind < count ? read_mib(arguments[optind]) : MOST_MIB;

	char name[96] = "";
	if (!(driver = dlopen("libcuda.so.1", RTLD_NOW)))
		FAIL("%s", dlerror());
	CUDA(cuInit, 0, 0, 0);
	CUDA(cuDeviceGetName, name, sizeof name, 0);
	CUDA(cuDeviceTotalMem_v2, &total, 0, 0);
	setvbuf(stdout, NULL, _IOLBF, 0);
	printf("%s: %zu MiB\n", name, total >> 20);
	size_t taken = take(wanted, block);
	printf(taken == wanted ? "took %zu MiB\n" : "out of memory after %zu MiB\n", taken);
	while (hold && getchar() != EOF)
		;
	return taken == wanted ? 0 : REFUSED;
}
