/* The simulated libcuda.so.1: the few CUDA types it needs, and what its files share. */
#ifndef SIMGPU_DRIVER_H
#define SIMGPU_DRIVER_H

#include "kernel.h"

typedef enum {
	CUDA_SUCCESS = 0,
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_NOT_INITIALIZED = 3,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_DEVICE = 101,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CUDA_ERROR_NOT_FOUND = 500,
	CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701,
	CUDA_ERROR_NOT_SUPPORTED = 801,
} CUresult;

typedef int CUdevice; /* an ordinal among the visible cards */
typedef unsigned long long CUdeviceptr;
typedef struct context *CUcontext;
typedef void *CUstream;

typedef struct pool *CUmemoryPool;

enum { DRIVER_VERSION = 13020 };
enum { MANAGED_TYPE = 2, LOCATION_NONE = 0, LOCATION_DEVICE = 1, LOCATION_LOCALITY_DOMAIN = 6 };

struct location {
	int type, id;
};

/* A locality domain is a part of a device, which is in the low byte of the id. */
static inline struct location whole_device(struct location location)
{
	bool domain = location.type == LOCATION_LOCALITY_DOMAIN;
	return domain ? (struct location){LOCATION_DEVICE, location.id & 0xff} : location;
}

/* How both CUmemAllocationProp and CUmemPoolProps begin. */
struct properties {
	int type, handle_types;
	struct location location;
};

struct context {
	CUdevice device;
	int users; /* 0: destroyed, or a primary context that is not active */
	uint32_t handles[24], stack, heap; /* the kernel's, for what it holds itself */
	uint64_t heap_bytes;
	struct page *pages; /* which small allocations share */
};

/* Pieces of 32 MiB, in which a pool or a device's graphs hold memory. */
enum { PIECE = 32 << 20 };
struct pieces {
	uint32_t *handles;
	uint64_t bytes;
};

#define TRY(call)                            \
	do {                                 \
		CUresult result_ = (call);   \
		if (result_ != CUDA_SUCCESS) \
			return result_;      \
	} while (0)

/* Opens each call that a test may fail, delay or stop through simgpu_interfere. */
#define ENTER() TRY(interference ? (CUresult)interference(__func__) : CUDA_SUCCESS)

/* A second exported name for a function. */
#define ALIAS(name, target) API extern __typeof__(target) name __attribute__((alias(#target)))

/* driver_device.c */
CUresult check_started(void);
CUresult check_device(CUdevice device);
int card_of(CUdevice device);
void device_sizes(CUdevice device, size_t *free_bytes, size_t *total_bytes);

/* driver_context.c */
CUresult current_context(CUcontext *context);

/* driver_memory.c */
/* The kernel's handle for so much of a device's memory, or 0. */
uint32_t take_memory(CUdevice device, uint64_t bytes);
/* Memory that belongs to the current context. */
CUresult allocate(CUdeviceptr *address, size_t bytes);
/* An address for memory that a pool, or with NULL a graph, accounts for. */
CUdeviceptr place_in_pool(CUmemoryPool pool, size_t bytes);
CUresult free_address(CUdeviceptr address, CUstream stream);
void free_memory_of(CUcontext context);

/* driver_memory_pools.c. `stream` is NULL where the memory is free at once. */
void pool_take_back(CUmemoryPool pool, size_t bytes, CUstream stream);
void pools_synchronize(void);
void pools_trim(void);
/* Grows or shrinks to hold these bytes. False, and no change, where the kernel refuses. */
bool resize_pieces(struct pieces *pieces, CUdevice device, uint64_t bytes);

/* driver_memory_virtual.c */
bool find_mapping(CUdeviceptr address, CUdeviceptr *start, size_t *bytes);

/* driver_stream.c */
#define LEGACY_STREAM ((CUstream)1)
#define PER_THREAD_DEFAULT_STREAM ((CUstream)2)
CUresult stream_context(CUstream stream, CUcontext *context);
/* False unless the stream is being captured, in which case its graph will need these bytes. */
bool capture_allocation(CUstream stream, size_t bytes);

/* Every exported function, sorted by name. build.py writes the table from the compiled files. */
struct entry_point {
	const char *name;
	void (*address)(void);
};
extern const struct entry_point entry_points[];
extern const size_t entry_point_count;

#endif
