/* Finds the driver that the program has loaded. No lock is held here: the loader has its own, and a
 * driver's constructor may come back through dlsym. */
#include "driver.h"

#include <dlfcn.h>

#include "symbols.h"

#define SYMBOL(name, suffix, ...) #name #suffix,
const char *const driver_symbols[FUNCTION_COUNT] = {HOOKS(SYMBOL) QUERIES(SYMBOL)};
void *_Atomic driver_functions[FUNCTION_COUNT];

static void *_Atomic next_functions[HOOK_COUNT];
static _Atomic bool bound;

/* A search of ours that failed must not show in the program's next dlerror. */
static void forget_error(void)
{
	char *(*last_error)(void) = next_dlsym()(RTLD_DEFAULT, "dlerror");
	if (last_error)
		last_error();
}

static bool bind(int mode)
{
	if (bound)
		return true;
	/* Never closed, so the addresses stay good. */
	void *library = open_library("libcuda.so.1", mode);
	for (int i = 0; library && i < FUNCTION_COUNT; i++)
		driver_functions[i] = next_dlsym()(library, driver_symbols[i]);
	forget_error();
	if (library)
		bound = true;
	return library;
}

bool driver_bind(void)
{
	return bind(RTLD_NOLOAD);
}

void *driver_next(int hook)
{
	void *next = next_functions[hook];
	if (next)
		return next;
	next = next_dlsym()(RTLD_NEXT, driver_symbols[hook]);
	forget_error();
	/* With nothing next, the export has taken the place of a library's own stub, which would load the driver. */
	if (bind(next ? RTLD_NOLOAD : 0) && !next)
		next = driver_functions[hook];
	next_functions[hook] = next;
	return next;
}
