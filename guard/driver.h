/* The real driver's functions, and the handlers that stand in front of some of them. */
#ifndef GUARD_DRIVER_H
#define GUARD_DRIVER_H

#include <stdbool.h>

#include "cuda_api.h"
#include "functions.h"

/* `first AND(a, b)` is `first, a, b`, and `first AND()` is `first`. */
#define AND(...) , ##__VA_ARGS__

#define HOOK_TYPE(name, suffix, version, handler, parameters, arguments) \
	typedef CUresult name##suffix##_fn parameters;
#define QUERY_TYPE(name, suffix, version, parameters) typedef CUresult name##suffix##_fn parameters;
HOOKS(HOOK_TYPE)
QUERIES(QUERY_TYPE)

#define INDEX(name, suffix, ...) name##suffix##_index,
enum { HOOKS(INDEX) HOOK_COUNT, LAST_HOOK = HOOK_COUNT - 1, QUERIES(INDEX) FUNCTION_COUNT };

extern const char *const driver_symbols[FUNCTION_COUNT];
extern void *_Atomic driver_functions[FUNCTION_COUNT];

/* Fills driver_functions if the program has loaded the driver, and says whether it has. */
bool driver_bind(void);
/* Where an exported hook passes the call on: another preloaded library, or the driver. */
void *driver_next(int hook);

/* Calls the driver itself. An old one lacks some functions. */
#define DRIVER(symbol, ...)                                                   \
	({                                                                    \
		symbol##_fn *function_ = driver_functions[symbol##_index];    \
		function_ ? function_(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND;    \
	})

#define HANDLER(name, suffix, version, handler, parameters, arguments) \
	CUresult handler(name##suffix##_fn *real AND parameters);
HOOKS(HANDLER)

#endif
