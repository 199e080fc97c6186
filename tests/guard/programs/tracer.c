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
int cuMemAlloc_v2(void *address, size_t bytes)
{
	int (*real)(void *, size_t) = dlsym(HANDLE, "cuMemAlloc_v2");
	calls++;
	return real(address, bytes);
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
