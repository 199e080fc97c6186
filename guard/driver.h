/* The real functions of libcuda and NVML, and the handlers that stand in front of some of them. */
#ifndef GUARD_DRIVER_H
#define GUARD_DRIVER_H

#include <stdbool.h>

#include "cuda_api.h"
#include "functions.h"
#include "nvml_api.h"

/* `first AND(a, b)` is `first, a, b`, and `first AND()` is `first`. */
#define AND(...) , ##__VA_ARGS__

#define HOOK_TYPE(name, suffix, version, handler, parameters, arguments) \
	typedef CUresult name##suffix##_fn parameters;                   \
	CUresult handler(name##suffix##_fn *real AND parameters);
#define NVML_HOOK_TYPE(name, suffix, version, handler, parameters, arguments) \
	typedef nvmlReturn_t name##suffix##_fn parameters;                    \
	nvmlReturn_t handler(name##suffix##_fn *real AND parameters);
#define QUERY_TYPE(name, suffix, version, parameters) typedef CUresult name##suffix##_fn parameters;
#define NVML_QUERY_TYPE(name, suffix, version, parameters) typedef nvmlReturn_t name##suffix##_fn parameters;
HOOKS(HOOK_TYPE)
NVML_HOOKS(NVML_HOOK_TYPE)
QUERIES(QUERY_TYPE)
NVML_QUERIES(NVML_QUERY_TYPE)

#define INDEX(name, suffix, ...) name##suffix##_index,
enum { ALL_HOOKS(INDEX) HOOK_COUNT, LAST_HOOK = HOOK_COUNT - 1, QUERIES(INDEX) NVML_QUERIES(INDEX) FUNCTION_COUNT };

extern const char *const driver_symbols[FUNCTION_COUNT];
extern void *_Atomic driver_functions[FUNCTION_COUNT];

bool is_nvml_function(int function);
/* Fills driver_functions for the hook's library if the program has loaded it, and says whether it has. */
bool driver_bind(int hook);
/* The same for NVML, which it loads if need be. */
bool driver_load_nvml(void);
/* Where an exported hook passes the call on: another preloaded library, or NVIDIA's. */
void *driver_next(int hook);

/* These call NVIDIA's library itself. An old one lacks some functions. */
#define CALL_REAL(symbol, missing, ...)                                    \
	({                                                                 \
		symbol##_fn *function_ = driver_functions[symbol##_index]; \
		function_ ? function_(__VA_ARGS__) : missing;              \
	})
#define DRIVER(symbol, ...) CALL_REAL(symbol, CUDA_ERROR_NOT_FOUND, __VA_ARGS__)
#define NVML(symbol, ...) CALL_REAL(symbol, NVML_ERROR_FUNCTION_NOT_FOUND, __VA_ARGS__)

#endif
