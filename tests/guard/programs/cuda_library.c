/* A library that uses CUDA. With LINKED it is linked with the driver. Otherwise it loads that as NVIDIA's runtime
 * does, in the mode that it is told. */
#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>

static void *driver;

#ifdef LINKED
#define CUDA(name, ...) ({ int name(); name(__VA_ARGS__); })
#else
#define CUDA(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
#endif

/* Gives the MiB that the card seems to have. */
size_t start(int mode)
{
	void *context;
	size_t total = 0;
	driver = dlopen("libcuda.so.1", mode);
	CUDA(cuInit, 0), CUDA(cuDevicePrimaryCtxRetain, &context, 0), CUDA(cuCtxSetCurrent, context);
	CUDA(cuDeviceTotalMem_v2, &total, 0);
	return total >> 20;
}

/* Gives the MiB that it got. */
size_t fill(int managed)
{
	size_t taken = 0, piece = 64 << 20;
	for (uint64_t address;
	     !(managed ? CUDA(cuMemAllocManaged, &address, piece, 1) : CUDA(cuMemAlloc_v2, &address, piece));)
		taken += piece;
	return taken >> 20;
}
