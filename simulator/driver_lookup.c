/* cuGetProcAddress, and the names of errors. No dlsym here: the driver layer replaces it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

enum { PER_THREAD_STREAM = 2, SYMBOL_NOT_FOUND = 1 };

/* The CUDA version from which a base name means this symbol. The other _v2 symbols date from 3.2. */
static const struct {
	const char *symbol;
	int since;
} revisions[] = {
	{"cuCtxCreate_v3", 11040},
	{"cuCtxCreate_v4", 12050},
	{"cuCtxDestroy_v2", 4000},
	{"cuCtxGetDevice_v2", 13000},
	{"cuCtxSynchronize_v2", 13000},
	{"cuDeviceGetUuid_v2", 11040},
	{"cuDevicePrimaryCtxRelease_v2", 11000},
	{"cuDevicePrimaryCtxReset_v2", 11000},
	{"cuGetProcAddress_v2", 12000},
};

static int since(const char *symbol)
{
	for (size_t i = 0; i < sizeof revisions / sizeof *revisions; i++)
		if (!strcmp(revisions[i].symbol, symbol))
			return revisions[i].since;
	return 3020;
}

static int compare(const void *name, const void *entry)
{
	return strcmp(name, ((const struct entry_point *)entry)->name);
}

static void *exported(const char *symbol, const char *suffix)
{
	char name[160];
	snprintf(name, sizeof name, "%s%s", symbol, suffix);
	const struct entry_point *entry = bsearch(name, entry_points, entry_point_count, sizeof *entry, compare);
	return entry ? (void *)entry->address : NULL;
}

static void *resolve(const char *base, int version, uint64_t flags)
{
	static const char *const suffixes[] = {"_v4", "_v3", "_v2", ""};
	for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
		char symbol[128];
		snprintf(symbol, sizeof symbol, "%s%s", base, suffixes[i]);
		if (!exported(symbol, "") || (*suffixes[i] && version < since(symbol)))
			continue;
		void *per_thread = exported(symbol, "_ptsz") ?: exported(symbol, "_ptds");
		return flags & PER_THREAD_STREAM && per_thread ? per_thread : exported(symbol, "");
	}
	return NULL;
}

API CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status)
{
	if (!name || !function || version > DRIVER_VERSION)
		return CUDA_ERROR_INVALID_VALUE;
	*function = resolve(name, version, flags);
	if (status)
		*status = *function ? 0 : SYMBOL_NOT_FOUND;
	return CUDA_SUCCESS;
}

API CUresult cuGetProcAddress(const char *name, void **function, int version, uint64_t flags)
{
	TRY(cuGetProcAddress_v2(name, function, version, flags, NULL));
	return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

#define ERROR(code, text) {code, #code, text}
static const struct {
	CUresult code;
	const char *name, *text;
} errors[] = {
	ERROR(CUDA_SUCCESS, "no error"),
	ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
	ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
	ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
	ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
	ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
	ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
	ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
	ERROR(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
	ERROR(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
};

static CUresult describe(CUresult code, bool by_name, const char **text)
{
	*text = NULL;
	for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
		if (errors[i].code == code)
			*text = by_name ? errors[i].name : errors[i].text;
	return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuGetErrorName(CUresult code, const char **name)
{
	return describe(code, true, name);
}

API CUresult cuGetErrorString(CUresult code, const char **text)
{
	return describe(code, false, text);
}

/* A function's own address, past anything that is preloaded. */
API void *simgpu_export(const char *symbol)
{
	return exported(symbol, "");
}
