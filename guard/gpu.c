#include "gpu.h"

#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "environment.h"
#include "lock.h"
#include "message.h"
#include "speed.h"

COLD_DATA struct plan plan;

/* CUDA's devices by ordinal, and then the cards that the process has only asked NVML about. */
static struct gpu gpus[2 * MAX_GPUS];

/* CUDA_VISIBLE_DEVICES counts as it was when the driver started. */
static enum { UNREAD, UNSET, SET } visibility;
COLD_DATA static char visible[MAX_GPUS * NAME_SIZE];

bool gpus_start(void)
{
	struct step_variables variables = step_variables();
	if (!variables.plan || !*variables.plan)
		return false;
	const char *fault = plan_parse(variables.plan, &plan);
	if (fault)
		say("the driver layer is off, because SHARDGUARD_PLAN is damaged: %s", fault);
	ledger_locate(variables.ledger);
	return !fault;
}

void gpus_forget(void)
{
	for (int i = 0; i < 2 * MAX_GPUS; i++)
		if (gpus[i].known)
			memset(&gpus[i], 0, sizeof gpus[i]);
	visibility = UNREAD;
}

static const char *visible_devices(void)
{
	if (visibility == UNREAD) {
		const char *list = getenv("CUDA_VISIBLE_DEVICES");
		visibility = list ? SET : UNSET;
		strncpy(visible, list ? list : "", sizeof visible - 1);
	}
	return visibility == SET ? visible : NULL;
}

CUresult start_driver(cuInit_fn *real, unsigned flags)
{
	CUresult result = real(flags);
	if (result == CUDA_SUCCESS) {
		lock();
		visible_devices();
		unlock();
	}
	return result;
}

static bool describe(CUdevice ordinal, struct device *device)
{
	CUuuid uuid;
	size_t memory;
	/* Only the second revision tells MIG instances apart. */
	if (DRIVER(cuDeviceGetUuid_v2, &uuid, ordinal) && DRIVER(cuDeviceGetUuid, &uuid, ordinal))
		return false;
	if (DRIVER(cuDeviceTotalMem_v2, &memory, ordinal))
		return false;
	*device = (struct device){.ordinal = ordinal, .memory = memory};
	memcpy(device->uuid, uuid.bytes, UUID_SIZE);
	return true;
}

static void enter_gpu(struct gpu *gpu, const struct device *device, struct limits limits)
{
	gpu->device = *device;
	gpu->limits = limits;
	gpu->entry = (struct ledger_entry){.gpu = digest(device->uuid, UUID_SIZE), .step = plan.step};
	gpu->known = true;
}

COLD static struct gpu *meet(CUdevice ordinal)
{
	struct gpu *gpu = &gpus[ordinal];
	struct device device;
	if (!describe(ordinal, &device))
		return NULL;
	lock();
	if (!gpu->known)
		enter_gpu(gpu, &device, plan_limits(&plan, &device, visible_devices()));
	unlock();
	return gpu;
}

struct gpu *gpu_of(CUdevice ordinal)
{
	if (ordinal < 0 || ordinal >= MAX_GPUS)
		return NULL;
	return gpus[ordinal].known ? &gpus[ordinal] : meet(ordinal);
}

struct gpu *gpu_if_known(CUdevice ordinal)
{
	return gpus[ordinal].known ? &gpus[ordinal] : NULL;
}

struct gpu *gpu_at(const CUmemLocation *location)
{
	if ((int)location->type == LOCALITY_DOMAIN_LOCATION)
		return gpu_of(location->id & 0xff);
	return location->type == CU_MEM_LOCATION_TYPE_DEVICE ? gpu_of(location->id) : NULL;
}

struct gpu *gpu_of_card(const struct device *card, const struct share *share)
{
	struct gpu *found = NULL;
	lock();
	for (int i = 0; !found && i < 2 * MAX_GPUS; i++) {
		if (i >= MAX_GPUS && !gpus[i].known)
			enter_gpu(&gpus[i], card, share_limits(&plan, share, card->memory));
		if (gpus[i].known && !memcmp(gpus[i].device.uuid, card->uuid, UUID_SIZE))
			found = &gpus[i];
	}
	unlock();
	return found;
}
