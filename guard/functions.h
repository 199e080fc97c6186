/* Every function of libcuda and NVML that the library replaces or calls.
 *
 * The symbol is NAME and SUFFIX joined; cuGetProcAddress knows it as NAME from CUDA VERSION on. */
#ifndef GUARD_FUNCTIONS_H
#define GUARD_FUNCTIONS_H

/* X(NAME, SUFFIX, VERSION, handler, parameters, arguments). A handler takes the real function first. */
#define EXPORTED_HOOKS(X)                                                                                     \
	X(cuGetProcAddress, , 11030, get_proc_address,                                                        \
	  (const char *name, void **found, int version, cuuint64_t flags), (name, found, version, flags))     \
	X(cuGetProcAddress, _v2, 12000, get_proc_address_v2,                                                  \
	  (const char *name, void **found, int version, cuuint64_t flags,                                     \
	   CUdriverProcAddressQueryResult *status),                                                           \
	  (name, found, version, flags, status))                                                              \
                                                                                                              \
	X(cuCtxCreate, , 2000, context_create, (CUcontext *made, unsigned flags, CUdevice device),            \
	  (made, flags, device))                                                                              \
	X(cuCtxCreate, _v2, 3020, context_create, (CUcontext *made, unsigned flags, CUdevice device),         \
	  (made, flags, device))                                                                              \
	X(cuCtxCreate, _v3, 11040, context_create_v3,                                                         \
	  (CUcontext *made, CUexecAffinityParam *affinity, int count, unsigned flags, CUdevice device),       \
	  (made, affinity, count, flags, device))                                                             \
	X(cuCtxCreate, _v4, 12050, context_create_v4,                                                         \
	  (CUcontext *made, CUctxCreateParams *parameters, unsigned flags, CUdevice device),                  \
	  (made, parameters, flags, device))                                                                  \
	X(cuCtxDestroy, , 2000, context_destroy, (CUcontext context), (context))                              \
	X(cuCtxDestroy, _v2, 4000, context_destroy, (CUcontext context), (context))                           \
	X(cuCtxAttach, , 2000, context_attach, (CUcontext *context, unsigned flags), (context, flags))        \
	X(cuCtxDetach, , 2000, context_detach, (CUcontext context), (context))                                \
	X(cuDevicePrimaryCtxRetain, , 7000, primary_retain, (CUcontext *context, CUdevice device),            \
	  (context, device))                                                                                  \
	X(cuDevicePrimaryCtxRelease, , 7000, primary_release, (CUdevice device), (device))                    \
	X(cuDevicePrimaryCtxRelease, _v2, 11000, primary_release, (CUdevice device), (device))                \
	X(cuDevicePrimaryCtxReset, , 7000, primary_reset, (CUdevice device), (device))                        \
	X(cuDevicePrimaryCtxReset, _v2, 11000, primary_reset, (CUdevice device), (device))                    \
                                                                                                              \
	X(cuDeviceTotalMem, _v2, 3020, total_memory, (size_t *bytes, CUdevice device), (bytes, device))       \
	X(cuMemGetInfo, _v2, 3020, memory_info, (size_t *available, size_t *total), (available, total))       \
	X(cuMemAlloc, _v2, 3020, memory_allocate, (CUdeviceptr *address, size_t bytes), (address, bytes))     \
	X(cuMemAllocManaged, , 6000, memory_allocate_managed,                                                 \
	  (CUdeviceptr *address, size_t bytes, unsigned flags), (address, bytes, flags))                      \
	X(cuMemAllocPitch, _v2, 3020, memory_allocate_pitched,                                                \
	  (CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element),               \
	  (address, pitch, width, height, element))                                                           \
	X(cuMemFree, _v2, 3020, memory_free, (CUdeviceptr address), (address))                                \
	X(cuMemFreeAsync, , 11020, memory_free_async, (CUdeviceptr address, CUstream stream),                 \
	  (address, stream))                                                                                  \
	X(cuMemFreeAsync, _ptsz, 11020, memory_free_async, (CUdeviceptr address, CUstream stream),            \
	  (address, stream))                                                                                  \
                                                                                                              \
	X(cuArrayCreate, _v2, 3020, array_create, (CUarray *array, const CUDA_ARRAY_DESCRIPTOR *shape),       \
	  (array, shape))                                                                                     \
	X(cuArray3DCreate, _v2, 3020, array_create_3d,                                                        \
	  (CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape), (array, shape))                             \
	X(cuArrayDestroy, , 2000, array_destroy, (CUarray array), (array))                                    \
	X(cuMipmappedArrayCreate, , 5000, mipmap_create,                                                      \
	  (CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels),                   \
	  (array, shape, levels))                                                                             \
	X(cuMipmappedArrayDestroy, , 5000, mipmap_destroy, (CUmipmappedArray array), (array))                 \
                                                                                                              \
	X(cuMemCreate, , 10020, virtual_create,                                                               \
	  (CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,         \
	   unsigned long long flags),                                                                         \
	  (handle, bytes, properties, flags))                                                                 \
	X(cuMemRetainAllocationHandle, , 11000, virtual_retain,                                               \
	  (CUmemGenericAllocationHandle *handle, void *address), (handle, address))                           \
	X(cuMemRelease, , 10020, virtual_release, (CUmemGenericAllocationHandle handle), (handle))            \
	X(cuMemMap, , 10020, virtual_map,                                                                     \
	  (CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,             \
	   unsigned long long flags),                                                                         \
	  (address, bytes, offset, handle, flags))                                                            \
	X(cuMemUnmap, , 10020, virtual_unmap, (CUdeviceptr address, size_t bytes), (address, bytes))          \
                                                                                                              \
	X(cuMemAllocAsync, , 11020, stream_allocate, (CUdeviceptr *address, size_t bytes, CUstream stream),   \
	  (address, bytes, stream))                                                                           \
	X(cuMemAllocAsync, _ptsz, 11020, stream_allocate_ptsz,                                                \
	  (CUdeviceptr *address, size_t bytes, CUstream stream), (address, bytes, stream))                    \
	X(cuMemAllocFromPoolAsync, , 11020, stream_allocate_from,                                             \
	  (CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream),                           \
	  (address, bytes, pool, stream))                                                                     \
	X(cuMemAllocFromPoolAsync, _ptsz, 11020, stream_allocate_from_ptsz,                                   \
	  (CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream),                           \
	  (address, bytes, pool, stream))                                                                     \
	X(cuMemPoolCreate, , 11020, pool_create, (CUmemoryPool *pool, const CUmemPoolProps *properties),      \
	  (pool, properties))                                                                                 \
	X(cuMemPoolDestroy, , 11020, pool_destroy, (CUmemoryPool pool), (pool))                               \
	X(cuMemPoolTrimTo, , 11020, pool_trim, (CUmemoryPool pool, size_t keep), (pool, keep))                \
	X(cuDeviceGraphMemTrim, , 11040, graph_memory_trim, (CUdevice device), (device))                      \
                                                                                                              \
	/* A pool gives memory back at a synchronisation. */                                                  \
	X(cuCtxSynchronize, , 2000, synchronize, (), ())                                                      \
	X(cuCtxSynchronize, _v2, 13000, synchronize_context, (CUcontext context), (context))                  \
	X(cuEventSynchronize, , 2000, synchronize_event, (CUevent event), (event))                            \
	X(cuStreamSynchronize, , 2000, synchronize_stream, (CUstream stream), (stream))                       \
	X(cuStreamSynchronize, _ptsz, 7000, synchronize_stream, (CUstream stream), (stream))

/* Not exported: programs look for cuInit in themselves to learn whether they were linked with the driver. */
#define LOOKED_UP_HOOKS(X) X(cuInit, , 2000, start_driver, (unsigned flags), (flags))

#define HOOKS(X) EXPORTED_HOOKS(X) LOOKED_UP_HOOKS(X)

/* X(NAME, SUFFIX, VERSION, parameters) */
#define QUERIES(X)                                                                                            \
	X(cuCtxGetCurrent, , 4000, (CUcontext *))                                                             \
	X(cuCtxGetDevice, , 2000, (CUdevice *))                                                               \
	X(cuCtxPopCurrent, _v2, 4000, (CUcontext *))                                                          \
	X(cuCtxPushCurrent, _v2, 4000, (CUcontext))                                                           \
	X(cuDeviceGetDefaultMemPool, , 11020, (CUmemoryPool *, CUdevice))                                     \
	X(cuDeviceGetGraphMemAttribute, , 11040, (CUdevice, CUgraphMem_attribute, void *))                    \
	X(cuDeviceGetMemPool, , 11020, (CUmemoryPool *, CUdevice))                                            \
	X(cuDeviceGetUuid, , 9020, (CUuuid *, CUdevice))                                                      \
	X(cuDeviceGetUuid, _v2, 11040, (CUuuid *, CUdevice))                                                  \
	X(cuDevicePrimaryCtxGetState, , 7000, (CUdevice, unsigned *, int *))                                  \
	X(cuMemPoolGetAttribute, , 11020, (CUmemoryPool, CUmemPool_attribute, void *))                        \
	X(cuStreamGetCtx, , 9020, (CUstream, CUcontext *))                                                    \
	X(cuStreamIsCapturing, , 10000, (CUstream, CUstreamCaptureStatus *))                                  \
	X(cuThreadExchangeStreamCaptureMode, , 10010, (CUstreamCaptureMode *))

/* NVML has no cuGetProcAddress, so these have no VERSION. The hooks act only under `view`. */
#define NVML_HOOKS(X)                                                                                         \
	X(nvmlDeviceGetMemoryInfo, , 0, card_memory, (nvmlDevice_t card, nvmlMemory_t *memory),               \
	  (card, memory))                                                                                     \
	X(nvmlDeviceGetMemoryInfo, _v2, 0, card_memory_v2, (nvmlDevice_t card, nvmlMemory_v2_t *memory),      \
	  (card, memory))

#define NVML_QUERIES(X)                                                                                       \
	X(nvmlDeviceGetComputeRunningProcesses, _v2, 0, (nvmlDevice_t, unsigned *, nvmlProcessInfo_t *))      \
	X(nvmlDeviceGetComputeRunningProcesses, _v3, 0, (nvmlDevice_t, unsigned *, nvmlProcessInfo_t *))      \
	X(nvmlDeviceGetCount, _v2, 0, (unsigned *))                                                           \
	X(nvmlDeviceGetHandleByUUID, , 0, (const char *, nvmlDevice_t *))                                     \
	X(nvmlDeviceGetIndex, , 0, (nvmlDevice_t, unsigned *))                                                \
	X(nvmlDeviceGetUUID, , 0, (nvmlDevice_t, char *, unsigned))                                           \
	X(nvmlInit, _v2, 0, (void))

#define ALL_HOOKS(X) HOOKS(X) NVML_HOOKS(X)

#endif
