/* The sizes that a program reads, from CUDA and from NVML. Under `view`, each of the step's GPUs has the size of
 * the step's budget. Without it, only CUDA's free memory is lowered. */
#include "budget.h"
#include "claim.h"
#include "driver.h"
#include "hooks.h"
#include "pools.h"
#include "sizes.h"
#include "survey.h"
#include "symbols.h"

/* For the Python hook, which must not take a share of a total that is already the budget. */
EXPORT int shardguard_view(void)
{
	return viewing();
}

static uint64_t visible_total(const struct gpu *gpu)
{
	return least(gpu->limits.step, gpu->device.memory);
}

/* `card` is as for a survey. What is free can be had in one piece. */
static nvmlMemory_t visible_memory(struct gpu *gpu, nvmlDevice_t card, uint64_t free_on_card)
{
	pools_review();
	survey(gpu, card);
	uint64_t left = budget_left(gpu), total = visible_total(gpu);
	return (nvmlMemory_t){.total = total,
			      .free = least(free_on_card, left / GPU_PAGE * GPU_PAGE),
			      .used = least(gpu->limits.step - left, total)};
}

CUresult total_memory(cuDeviceTotalMem_v2_fn *real, size_t *bytes, CUdevice device)
{
	CUresult result = real(bytes, device);
	struct gpu *gpu = result == CUDA_SUCCESS && plan.view && bytes ? gpu_of(device) : NULL;
	if (gpu)
		*bytes = visible_total(gpu);
	return result;
}

CUresult memory_info(cuMemGetInfo_v2_fn *real, size_t *available, size_t *total)
{
	CUresult result = real(available, total);
	CUcontext context;
	struct gpu *gpu = result == CUDA_SUCCESS ? current_gpu(&context) : NULL;
	if (gpu && available) {
		budget_await_guesses(gpu); /* a program sizes itself by this answer */
		*available = visible_memory(gpu, NULL, *available).free;
	}
	if (gpu && total && plan.view)
		*total = visible_total(gpu);
	return result;
}

/* CUDA's total leaves out what the driver reserves. Only the second revision of NVML's call tells that. */
static uint64_t usable_memory(nvmlDevice_t card, uint64_t total)
{
	nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
	return NVML(nvmlDeviceGetMemoryInfo_v2, card, &memory) ? total : minus(memory.total, memory.reserved);
}

/* NULL for a card that is not the step's. It needs no CUDA. */
static struct gpu *step_gpu(nvmlDevice_t card, uint64_t total)
{
	char name[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	struct device device = {.ordinal = -1};
	if (NVML(nvmlDeviceGetUUID, card, name, sizeof name) || !uuid_parse(name, device.uuid))
		return NULL;
	/* A MIG instance's index counts within its card. */
	unsigned index, count = 0;
	if (name[0] == 'G' && !NVML(nvmlDeviceGetIndex, card, &index) && !NVML(nvmlDeviceGetCount_v2, &count))
		device.ordinal = (int)index;
	const struct share *share = plan_share_of_card(&plan, &device, (int)count);
	if (!share)
		return NULL;
	device.memory = usable_memory(card, total);
	return gpu_of_card(&device, share);
}

nvmlReturn_t card_memory(nvmlDeviceGetMemoryInfo_fn *real, nvmlDevice_t card, nvmlMemory_t *memory)
{
	nvmlReturn_t result = real(card, memory);
	struct gpu *gpu = result == NVML_SUCCESS ? step_gpu(card, memory->total) : NULL;
	if (gpu)
		*memory = visible_memory(gpu, card, memory->free);
	return result;
}

nvmlReturn_t card_memory_v2(nvmlDeviceGetMemoryInfo_v2_fn *real, nvmlDevice_t card, nvmlMemory_v2_t *memory)
{
	nvmlReturn_t result = real(card, memory);
	struct gpu *gpu = result == NVML_SUCCESS ? step_gpu(card, memory->total) : NULL;
	if (gpu) {
		nvmlMemory_t seen = visible_memory(gpu, card, memory->free);
		*memory = (nvmlMemory_v2_t){memory->version, .total = seen.total, .free = seen.free, .used = seen.used};
	}
	return result;
}
