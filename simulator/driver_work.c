/* Streams, events, modules, copies and host memory. Work is done at once, and a kernel does nothing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

/* Longer copies and fills are cut short, or a test of 16 GiB of device memory would need as much RAM. */
enum { LONGEST_COPY = 1 << 20 };

/* These ignore their arguments, which the calling conventions allow. */
#define ANSWERS(name, result)   \
	API CUresult name(void) \
	{                       \
		return result;  \
	}
#define SUCCEEDS(name) ANSWERS(name, CUDA_SUCCESS)
#define REFUSES(name) ANSWERS(name, CUDA_ERROR_NOT_SUPPORTED)
#define MAKES_HANDLE(name)                \
	API CUresult name(void **handle)  \
	{                                 \
		*handle = new_handle();   \
		return CUDA_SUCCESS;      \
	}

static void *new_handle(void)
{
	static _Atomic uintptr_t last = 0x1000;
	return (void *)(last += 16);
}

MAKES_HANDLE(cuEventCreate)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuStreamCreateWithPriority)

SUCCEEDS(cuDevicePrimaryCtxSetFlags_v2)
SUCCEEDS(cuEventDestroy_v2)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamWaitEvent)

/* NVIDIA's runtime starts by asking for the driver's private tables, and then only says "error 801". */
API CUresult cuGetExportTable(void)
{
	static bool has_told;
	if (!__atomic_exchange_n(&has_told, true, __ATOMIC_RELAXED))
		fputs("shardguard: this GPU is simulated, and cannot run NVIDIA's CUDA runtime, which PyTorch, JAX and "
		      "TensorFlow need. It runs take-gpu-memory, nvidia-smi and the driver API's memory calls.\n",
		      stderr);
	return CUDA_ERROR_NOT_SUPPORTED;
}

/* PyTorch wants these to exist before it calls any other. */
REFUSES(cuMemExportToShareableHandle)
REFUSES(cuMemImportFromShareableHandle)
REFUSES(cuStreamWriteValue32)

/* A module that takes memory is known by its address, and ends with its context. */
API CUresult cuModuleLoadData(CUdeviceptr *module, const void *image UNUSED)
{
	TRY(check_started());
	*module = (uintptr_t)new_handle();
	return machine()->module_bytes ? allocate(module, machine()->module_bytes) : CUDA_SUCCESS;
}
ALIAS(cuModuleLoadFatBinary, cuModuleLoadData);

API CUresult cuModuleUnload(CUdeviceptr module)
{
	TRY(check_started());
	return machine()->module_bytes ? free_address(module, NULL) : CUDA_SUCCESS;
}

API CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
	*least = 0;
	*greatest = -5;
	return CUDA_SUCCESS;
}

API CUresult cuLaunchHostFunc(CUstream stream UNUSED, void (*function)(void *), void *argument)
{
	function(argument);
	return CUDA_SUCCESS;
}

API CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags UNUSED)
{
	return posix_memalign(address, 4096, bytes) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

API CUresult cuMemAllocHost_v2(void **address, size_t bytes)
{
	return cuMemHostAlloc(address, bytes, 0);
}

API CUresult cuMemFreeHost(void *address)
{
	free(address);
	return CUDA_SUCCESS;
}

API CUresult cuMemcpy(void *to, const void *from, size_t bytes)
{
	memmove(to, from, bytes < LONGEST_COPY ? bytes : LONGEST_COPY);
	return CUDA_SUCCESS;
}
ALIAS(cuMemcpyAsync, cuMemcpy);
ALIAS(cuMemcpyDtoD_v2, cuMemcpy);
ALIAS(cuMemcpyDtoDAsync_v2, cuMemcpy);
ALIAS(cuMemcpyDtoH_v2, cuMemcpy);
ALIAS(cuMemcpyDtoHAsync_v2, cuMemcpy);
ALIAS(cuMemcpyHtoD_v2, cuMemcpy);
ALIAS(cuMemcpyHtoDAsync_v2, cuMemcpy);

API CUresult cuMemcpyDtoH_v2_ptds(void *to, const void *from, size_t bytes)
{
	return cuMemcpy(to, from, bytes);
}

API CUresult cuMemsetD8_v2(void *to, unsigned char value, size_t count)
{
	memset(to, value, count < LONGEST_COPY ? count : LONGEST_COPY);
	return CUDA_SUCCESS;
}
ALIAS(cuMemsetD8Async, cuMemsetD8_v2);

API CUresult cuMemsetD32_v2(uint32_t *to, uint32_t value, size_t count)
{
	for (size_t i = 0; i < count && i < LONGEST_COPY / sizeof value; i++)
		to[i] = value;
	return CUDA_SUCCESS;
}
ALIAS(cuMemsetD32Async, cuMemsetD32_v2);
