/* The simulated libcuda.so.1: the few CUDA types it needs, and what its files share. */
#ifndef SIMGPU_DRIVER_H
#define SIMGPU_DRIVER_H

#include <stddef.h>

#include "card.h"

typedef enum {
	CUDA_SUCCESS = 0,
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_NOT_INITIALIZED = 3,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_DEVICE = 101,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CUDA_ERROR_NOT_FOUND = 500,
	CUDA_ERROR_NOT_SUPPORTED = 801,
} CUresult;

typedef int CUdevice; /* an ordinal among the visible cards */
typedef unsigned long long CUdeviceptr;
typedef struct context *CUcontext;
typedef void *CUstream;

enum { DRIVER_VERSION = 13020 };

struct context {
	CUdevice device;
	int users; /* 0: destroyed, or a primary context that is not active */
};

#define TRY(call)                            \
	do {                                 \
		CUresult result_ = (call);   \
		if (result_ != CUDA_SUCCESS) \
			return result_;      \
	} while (0)

/* A second exported name for a function. */
#define ALIAS(name, target) API extern __typeof__(target) name __attribute__((alias(#target)))

/* driver_device.c */
CUresult check_started(void);
CUresult check_device(CUdevice device);
int card_of(CUdevice device);

/* driver_context.c */
CUresult current_context(CUcontext *context);

/* driver_memory.c */
void free_memory_of(CUcontext context);

/* Every exported function, sorted by name. build.py writes the table from the compiled files. */
struct entry_point {
	const char *name;
	void (*address)(void);
};
extern const struct entry_point entry_points[];
extern const size_t entry_point_count;

#endif
