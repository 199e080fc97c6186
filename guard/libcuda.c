/* The GPUs behind CUDA's ordinals, and what CUDA's own calls show where the kernel's requests do not. */
#include "libcuda.h"

cuda_fn *_Atomic driver_functions[FUNCTION_COUNT];

/* cuInit has entered the GPU already, unless the library does not recognise the kernel driver. */
COLD static struct gpu *meet(int ordinal)
{
	struct device device = {0};
	/* Only the second revision tells MIG instances apart. */
	if ((DRIVER(cuDeviceGetUuid_v2, device.uuid, ordinal) && DRIVER(cuDeviceGetUuid, device.uuid, ordinal)) ||
	    DRIVER(cuDeviceTotalMem_v2, &device.memory, ordinal))
		return NULL;
	LOCK_FOR_SCOPE();
	struct gpu *gpu = gpu_enter(&device);
	if (gpu)
		gpu->ordinal = ordinal;
	gpus_by_ordinal[ordinal] = gpu;
	return gpu;
}

struct gpu *gpu_of(int ordinal)
{
	return ordinal < 0 || ordinal >= MAX_GPUS ? NULL : gpus_by_ordinal[ordinal] ?: meet(ordinal);
}

struct gpu *current_gpu(void)
{
	int device;
	return DRIVER(cuCtxGetDevice, &device) ? NULL : gpu_of(device);
}

/* The kernel's sizes are not lowered on a GPU with unified memory, for which libcuda reads /proc/meminfo; with a
 * kernel driver that is not recognised; and without `view`, where NVML stays true. */
void total_read(uint64_t mark UNUSED, size_t *bytes, int device)
{
	struct gpu *gpu = bytes ? gpu_of(device) : NULL;
	if (gpu)
		*bytes = visible_total(gpu, *bytes);
}

CUresult memory_info(cuda_fn *real, size_t *available, size_t *total)
{
	last_free = UINT64_MAX;
	CUresult result = CALL(real, available, total);
	bool is_lowered = result == CUDA_SUCCESS && available && *available == last_free;
	struct gpu *gpu = result == CUDA_SUCCESS && !is_lowered ? current_gpu() : NULL;
	if (gpu && available)
		*available = visible_free(gpu, *available);
	if (gpu && total)
		*total = visible_total(gpu, *total);
	return result;
}

/* A context needs GPU memory. If none was counted, the driver has a way to get it that the library does not know. */
CUresult context_create(cuda_fn *real, word a, word b, word c, word d, word e)
{
	measure_context(false);
	CUresult result = real(a, b, c, d, e);
	measure_context(true);
	if (result == CUDA_SUCCESS && !has_counted)
		report_uncounted();
	return result;
}

CUresult awaits(cuda_fn *real, word a, word b, word c, word d, word e)
{
	slices_renew(false);
	return real(a, b, c, d, e);
}

/* For `check --job`: the latest time slice that the kernel took for a context on the device, or 0. */
EXPORT uint64_t shardguard_slice(int ordinal)
{
	struct gpu *gpu = gpu_of(ordinal);
	return gpu ? gpu->accepted_slice : 0;
}

/* For the Python hook. */
EXPORT void shardguard_flag(int ordinal, unsigned flags)
{
	struct gpu *gpu = gpu_of(ordinal);
	if (gpu)
		peak_flag(gpu, flags);
}

/* For the same. A framework's own cap refuses a request before the driver sees it. */
EXPORT void shardguard_need(int ordinal, uint64_t need)
{
	struct gpu *gpu = gpu_of(ordinal);
	if (gpu)
		note_need(gpu, need);
}

/* For the Python hook, which has to know what the process sees of a device: the real card's size, or 0. */
EXPORT uint64_t shardguard_card(int ordinal)
{
	struct gpu *gpu = gpu_of(ordinal);
	return gpu ? gpu->device.memory : 0;
}
