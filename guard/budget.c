#include "budget.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"
#include "environment.h"
#include "lock.h"
#include "message.h"
#include "sizes.h"
#include "speed.h"

enum { COLLISIONS = 32 };

static struct plan plan;
static struct gpu gpus[MAX_GPUS];
static _Atomic bool told;

/* CUDA_VISIBLE_DEVICES counts as it was when the driver started. */
static enum { UNREAD, UNSET, SET } visibility;
static char visible[MAX_GPUS * NAME_SIZE];

bool budget_start(void)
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

void budget_forget(void)
{
	for (int i = 0; i < MAX_GPUS; i++)
		if (gpus[i].known)
			memset(&gpus[i], 0, sizeof gpus[i]);
	visibility = UNREAD;
	told = false;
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

COLD static struct gpu *meet(CUdevice ordinal)
{
	struct gpu *gpu = &gpus[ordinal];
	struct device device;
	if (!describe(ordinal, &device))
		return NULL;
	lock();
	if (!gpu->known) {
		gpu->device = ordinal;
		gpu->limits = plan_limits(&plan, &device, visible_devices());
		gpu->entry = (struct ledger_entry){.gpu = digest(device.uuid, UUID_SIZE), .step = plan.step};
		gpu->known = true;
	}
	unlock();
	return gpu;
}

struct gpu *budget_gpu(CUdevice ordinal)
{
	if (ordinal < 0 || ordinal >= MAX_GPUS)
		return NULL;
	return gpus[ordinal].known ? &gpus[ordinal] : meet(ordinal);
}

struct gpu *budget_gpu_at(const CUmemLocation *location)
{
	if ((int)location->type == LOCALITY_DOMAIN_LOCATION)
		return budget_gpu(location->id & 0xff);
	return location->type == CU_MEM_LOCATION_TYPE_DEVICE ? budget_gpu(location->id) : NULL;
}

static bool fits(const struct gpu *gpu, uint64_t bytes, uint64_t tolerance)
{
	struct use use = ledger_use(&gpu->entry);
	return plus(use.job, bytes) <= plus(gpu->limits.job, tolerance) &&
	       plus(use.step, bytes) <= plus(gpu->limits.step, tolerance);
}

static bool fits_among_the_living(struct gpu *gpu, uint64_t bytes, uint64_t tolerance)
{
	ledger_check(&gpu->entry);
	if (fits(gpu, bytes, tolerance))
		return true;
	ledger_verify(&gpu->entry);
	ledger_reap(&gpu->entry);
	return fits(gpu, bytes, tolerance);
}

/* A request is published only if it seems to fit, so that a hopeless one never crowds out another. If it no
 * longer fits then, it has collided with another process's; both step back, for different times. */
bool budget_charge(struct gpu *gpu, uint64_t bytes)
{
	struct ledger_entry *entry = &gpu->entry;
	for (int attempt = 1; attempt <= COLLISIONS; attempt++) {
		lock();
		bool hopeful = fits_among_the_living(gpu, bytes, 0), granted = false;
		if (hopeful) {
			ledger_publish(entry, entry->held + bytes);
			if (!(granted = fits(gpu, 0, 0)))
				ledger_publish(entry, entry->held - bytes);
		}
		long place = entry->index % 16;
		unlock();
		if (granted || !hopeful)
			return granted;
		nap(place * attempt);
	}
	return false;
}

void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge)
{
	if (credit == charge)
		return;
	ledger_check(&gpu->entry);
	ledger_publish(&gpu->entry, plus(minus(gpu->entry.held, credit), charge));
}

void budget_credit(struct gpu *gpu, uint64_t bytes)
{
	lock();
	budget_exchange(gpu, bytes, 0);
	unlock();
}

bool budget_exceeded(struct gpu *gpu, uint64_t tolerance)
{
	lock();
	bool exceeded = !fits_among_the_living(gpu, 0, tolerance);
	unlock();
	return exceeded;
}

static struct use use_by_the_living(struct gpu *gpu)
{
	lock();
	ledger_verify(&gpu->entry);
	ledger_reap(&gpu->entry);
	struct use use = ledger_use(&gpu->entry);
	unlock();
	return use;
}

uint64_t budget_left(struct gpu *gpu)
{
	struct use use = use_by_the_living(gpu);
	return least(minus(gpu->limits.job, use.job), minus(gpu->limits.step, use.step));
}

COLD CUresult budget_refuse(struct gpu *gpu, uint64_t bytes, const char *what)
{
	if (atomic_exchange(&told, true))
		return CUDA_ERROR_OUT_OF_MEMORY;
	const struct limits *limits = &gpu->limits;
	struct use use = use_by_the_living(gpu);
	bool by_step = minus(limits->step, use.step) < minus(limits->job, use.job);
	say("refused %s%s on GPU %d: this %s's budget there is %s (%" PRIu64 " of %" PRIu64 " shards), "
	    "and its processes hold %s, counting %s for each CUDA context",
	    size_text(bytes).text, what, gpu->device, by_step ? "step" : "job",
	    size_text(by_step ? limits->step : limits->job).text, by_step ? limits->share->step : limits->share->job,
	    limits->share->total, size_text(by_step ? use.step : use.job).text, size_text(limits->context).text);
	return CUDA_ERROR_OUT_OF_MEMORY;
}
