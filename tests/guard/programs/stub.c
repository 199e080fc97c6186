/* A library with its own stub for a driver function, which loads the driver at the first call, as XLA has. */
#include <dlfcn.h>
#include <stddef.h>

int cuGetProcAddress(const char *name, void **found, int version, unsigned long flags)
{
	__typeof__(cuGetProcAddress) *real = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress");
	return real(name, found, version, flags);
}

void *through_stub(const char *name)
{
	void *found = NULL;
	cuGetProcAddress(name, &found, 12000, 0);
	return found;
}
