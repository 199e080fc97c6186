/* The part of NVML that the library uses, under NVIDIA's names. The tests compare it with nvml.h. */
#ifndef GUARD_NVML_API_H
#define GUARD_NVML_API_H

#include <stddef.h>

typedef enum {
	NVML_SUCCESS = 0,
	NVML_ERROR_FUNCTION_NOT_FOUND = 13,
} nvmlReturn_t;

enum { NVML_DEVICE_UUID_V2_BUFFER_SIZE = 96 };

typedef struct nvmlDevice_st *nvmlDevice_t;

typedef struct {
	unsigned long long total;
	unsigned long long free;
	unsigned long long used;
} nvmlMemory_t;

typedef struct {
	unsigned version;
	unsigned long long total;
	unsigned long long reserved;
	unsigned long long free;
	unsigned long long used;
} nvmlMemory_v2_t;

#define nvmlMemory_v2 ((unsigned)(sizeof(nvmlMemory_v2_t) | 2 << 24))

typedef struct {
	unsigned pid;
	unsigned long long usedGpuMemory; /* all ones: not available */
	unsigned gpuInstanceId;
	unsigned computeInstanceId;
} nvmlProcessInfo_t;

#endif
