/* Finds the libcuda and the NVML that the program has loaded. No lock is held here: the loader has its own, and
 * a driver's constructor may come back through dlsym. */
#include "driver.h"

#include <dlfcn.h>

#include "symbols.h"

#define SYMBOL(name, suffix, ...) #name #suffix,
const char *const driver_symbols[FUNCTION_COUNT] = {ALL_HOOKS(SYMBOL) QUERIES(SYMBOL) NVML_QUERIES(SYMBOL)};
void *_Atomic driver_functions[FUNCTION_COUNT];

static void *_Atomic next_functions[HOOK_COUNT];

static struct library {
	const char *soname;
	_Atomic bool bound;
} libcuda = {"libcuda.so.1", false}, libnvml = {"libnvidia-ml.so.1", false};

bool is_nvml_function(int function)
{
	return driver_symbols[function][0] == 'n';
}

static struct library *library_of(int function)
{
	return is_nvml_function(function) ? &libnvml : &libcuda;
}

/* A search of ours that failed must not show in the program's next dlerror. */
static void forget_error(void)
{
	char *(*last_error)(void) = next_dlsym()(RTLD_DEFAULT, "dlerror");
	if (last_error)
		last_error();
}

static bool bind(struct library *library, int mode)
{
	if (library->bound)
		return true;
	/* Never closed, so the addresses stay good. */
	void *handle = open_library(library->soname, mode);
	for (int i = 0; handle && i < FUNCTION_COUNT; i++)
		if (library_of(i) == library)
			driver_functions[i] = next_dlsym()(handle, driver_symbols[i]);
	forget_error();
	if (handle)
		library->bound = true;
	return handle;
}

bool driver_bind(int hook)
{
	return bind(library_of(hook), RTLD_NOLOAD);
}

bool driver_load_nvml(void)
{
	return bind(&libnvml, 0);
}

void *driver_next(int hook)
{
	void *next = next_functions[hook];
	if (next)
		return next;
	next = next_dlsym()(RTLD_NEXT, driver_symbols[hook]);
	forget_error();
	/* With nothing next, the export has taken the place of a library's own stub, which would load the driver. */
	if (bind(library_of(hook), next ? RTLD_NOLOAD : 0) && !next)
		next = driver_functions[hook];
	next_functions[hook] = next;
	return next;
}
