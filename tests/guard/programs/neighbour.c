/* A library that looks symbols up for itself, as OpenMP's runtime does. Each copy has its own NUMBER. */
#define _GNU_SOURCE
#include <dlfcn.h>

#define NUMBERED(name)         \
	int name(void)         \
	{                      \
		return NUMBER; \
	}

NUMBERED(which)
NUMBERED(cudnnCreate)
NUMBERED(curl_x)
NUMBERED(cuMemAlloc_v2_and_more)
NUMBERED(cuCtxDetach)

/* The number of the library that has what dlsym finds from here, or 0. */
int ask(void *handle, const char *name)
{
	int (*found)(void) = dlsym(handle, name);
	return found ? found() : 0;
}
