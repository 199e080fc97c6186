/* A libcuda.so.1 in two layers, as under WSL. Its constructor loads INNER_DRIVER and looks every function up.
 * It also knows a revision of cuMemAllocManaged that is yet to come. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "libcuda.h"

enum { FUTURE = 99000 };

#define ALL(X) HOOKS(X) QUERIES(X) X(cuInit, , ) X(cuCtxSetCurrent, , )

int future_allocation(void)
{
	return FUTURE;
}

#define FORWARD(name, suffix, ...)                                                                     \
	static int (*inner_##name##suffix)(word, word, word, word, word);                              \
	int name##suffix(word a, word b, word c, word d, word e)                                       \
	{                                                                                              \
		if (strcmp(#name, "cuGetProcAddress") || (int)c != FUTURE)                             \
			return inner_##name##suffix(a, b, c, d, e);                                    \
		*(void **)b = future_allocation;                                                       \
		return 0;                                                                              \
	}
ALL(FORWARD)

__attribute__((constructor)) static void load(void)
{
	void *inner = dlopen(getenv("INNER_DRIVER"), RTLD_NOW);
#define LOOK_UP(name, suffix, ...) inner_##name##suffix = dlsym(inner, #name #suffix);
	ALL(LOOK_UP)
}
