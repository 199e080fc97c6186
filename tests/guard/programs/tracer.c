/* A user's own preloaded library, which counts allocations. It finds the real function in HANDLE. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

static int calls;

int traced_calls(void)
{
	return calls;
}

#ifdef HANDLE
int cuMemAllocManaged(void *address, size_t bytes, unsigned flags)
{
	int (*real)(void *, size_t, unsigned) = dlsym(HANDLE, "cuMemAllocManaged");
	calls++;
	return real(address, bytes, flags);
}
#else
/* Or it counts lookups. */
void *dlsym(void *handle, const char *name)
{
	void *(*real)(void *, const char *) =
		dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5") ?: dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
	calls++;
	return real(handle, name);
}
#endif
