/* The part of CUDA's driver API that the library uses, under NVIDIA's names. The tests compare it with cuda.h. */
#pragma once

#include "kernel.h"

typedef enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NOT_FOUND = 500 } CUresult;
enum { CU_GET_PROC_ADDRESS_LEGACY_STREAM = 1, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2 };
enum { CU_MEM_ALLOCATION_TYPE_MANAGED = 2, CU_MEM_LOCATION_TYPE_NONE = 0, CU_MEM_LOCATION_TYPE_DEVICE = 1 };
enum { CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5 };
enum { CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7 };
enum { LOCALITY_DOMAIN_LOCATION = 6 }; /* a part of the GPU in the id's low byte, from CUDA 13.5 on */

typedef struct {
	int type, id;
} CUmemLocation;

typedef struct { /* its beginning */
	int allocType, handleTypes;
	CUmemLocation location;
} CUmemPoolProps;

/* All of the functions below take at most five integers or pointers, which x86-64 and aarch64 pass in registers. So
 * one type serves for all, and a handler takes only as many of the arguments as it needs. */
typedef uint64_t word;
typedef CUresult cuda_fn(word, word, word, word, word);
#define CALL(function, ...) CALL_WITH_FIVE(function, __VA_ARGS__, 0, 0, 0, 0)
#define CALL_WITH_FIVE(f, a, b, c, d, e, ...) (f)((word)(a), (word)(b), (word)(c), (word)(d), (word)(e))

/* X(NAME, SUFFIX, VERSION, handler). The symbol is NAME and SUFFIX joined, and cuGetProcAddress knows it as NAME
 * from CUDA VERSION on. The handlers of this list make the call. Their first argument is the real function. */
#define WRAPPED(X)                                              \
	X(cuMemGetInfo, _v2, 3020, memory_info)                 \
	X(cuCtxCreate, , 2000, context_create)                  \
	X(cuCtxCreate, _v2, 3020, context_create)               \
	X(cuCtxCreate, _v3, 11040, context_create)              \
	X(cuCtxCreate, _v4, 12050, context_create)              \
	X(cuDevicePrimaryCtxRetain, , 7000, primary_retain)     \
	X(cuMemAllocManaged, , 6000, managed_allocate)          \
	X(cuMemAlloc, _v2, 3020, plain_allocate)                \
	X(cuMemAllocAsync, , 11020, plain_allocate)             \
	X(cuMemAllocAsync, _ptsz, 11020, plain_allocate)        \
	X(cuMemCreate, , 10020, plain_allocate)                 \
	X(cuMemAllocFromPoolAsync, , 11020, pool_allocate)      \
	X(cuMemAllocFromPoolAsync, _ptsz, 11020, pool_allocate)
/* These run after a call that has succeeded. Their first argument is `holdings_mark` from before it. */
#define OBSERVED(X)                                                \
	X(cuGetProcAddress, , 11030, address_found)                \
	X(cuGetProcAddress, _v2, 12000, address_found)             \
	X(cuDeviceTotalMem, _v2, 3020, total_read)                 \
	X(cuCtxDestroy, , 2000, context_destroyed)                 \
	X(cuCtxDestroy, _v2, 4000, context_destroyed)              \
	X(cuCtxDetach, , 2000, context_destroyed)                  \
	X(cuDevicePrimaryCtxRelease, , 7000, primary_released)     \
	X(cuDevicePrimaryCtxRelease, _v2, 11000, primary_released) \
	X(cuDevicePrimaryCtxReset, , 7000, primary_reset)          \
	X(cuDevicePrimaryCtxReset, _v2, 11000, primary_reset)      \
	X(cuMemRelease, , 10020, memory_freed)                     \
	X(cuMemFree, _v2, 3020, memory_freed)                      \
	X(cuMemFreeAsync, , 11020, memory_freed)                   \
	X(cuMemFreeAsync, _ptsz, 11020, memory_freed)              \
	X(cuMemPoolCreate, , 11020, pool_created)                  \
	X(cuMemPoolTrimTo, , 11020, pool_trimmed)                  \
	X(cuMemPoolDestroy, , 11020, pool_destroyed)               \
	X(cuMemGetDefaultMemPool, , 13000, pool_found)             \
	X(cuMemGetMemPool, , 13000, pool_found)
#define HOOKS(X) WRAPPED(X) OBSERVED(X)
/* Wrapped only under compute=share. A busy program may not call the kernel for hours, but it waits for results. */
#define WAITS(X)                                    \
	X(cuCtxSynchronize, , 2000, awaits)         \
	X(cuCtxSynchronize, _v2, 13000, awaits)     \
	X(cuStreamSynchronize, , 2000, awaits)      \
	X(cuStreamSynchronize, _ptsz, 7000, awaits) \
	X(cuEventSynchronize, , 2000, awaits)       \
	X(cuEventQuery, , 2000, awaits)             \
	X(cuMemcpyDtoH, _v2, 3020, awaits)          \
	X(cuMemcpyDtoH, _v2_ptds, 7000, awaits)
#define QUERIES(X)                          \
	X(cuCtxGetCurrent, , 4000, )        \
	X(cuCtxGetDevice, , 2000, )         \
	X(cuDeviceGetUuid, , 9020, )        \
	X(cuDeviceGetUuid, _v2, 11040, )    \
	X(cuMemPoolGetAttribute, , 11020, ) \
	X(cuDevicePrimaryCtxGetState, , 7000, )

#define INDEX(name, suffix, ...) name##suffix##_index,
enum { HOOKS(INDEX) WAITS(INDEX) QUERIES(INDEX) FUNCTION_COUNT };

/* libcuda.c. An old libcuda lacks some functions. */
extern cuda_fn *_Atomic driver_functions[FUNCTION_COUNT];
#define DRIVER(symbol, ...) \
	(driver_functions[symbol##_index] ? CALL(driver_functions[symbol##_index], __VA_ARGS__) : CUDA_ERROR_NOT_FOUND)
struct gpu *gpu_of(int ordinal); /* NULL: the driver knows no such device, or there is no plan */
struct gpu *current_gpu(void); /* NULL: the thread has no context */
CUresult context_create(cuda_fn *real, word a, word b, word c, word d, word e);

/* hooks.c: if the program has loaded libcuda and has a plan, this puts the handlers in their places. */
void hooks_install(void);
/* ioctl.c: what takes the place of libc's own ioctl, for libraries that are opened with RTLD_DEEPBIND. */
ioctl_fn ioctl_for_libc;
extern void *_Atomic libc_ioctl;
