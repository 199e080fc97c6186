/* A context costs a flat charge, and takes its plain memory and its arrays with it when it ends. */
#include <string.h>

#include "claim.h"
#include "driver.h"
#include "lock.h"
#include "speed.h"

#define FOR_A_CONTEXT " for a CUDA context"

static struct primary {
	_Atomic bool charged;
	_Atomic CUcontext context; /* NULL unless it is charged and the program has retained it */
	struct gpu *_Atomic gpu; /* set before the context */
	unsigned retaining; /* threads that are in cuDevicePrimaryCtxRetain */
	uint64_t retains;
} primaries[MAX_GPUS];

static __thread struct primary *latest; /* on the GPU that this thread last used */

void contexts_forget(void)
{
	memset(primaries, 0, sizeof primaries);
}

static bool primary_is(CUdevice device, bool active)
{
	unsigned flags;
	int state;
	return DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &state) == CUDA_SUCCESS && !!state == active;
}

/* The driver also starts a primary context by itself: for a green context, and after a reset. */
static void notice_primary(struct gpu *gpu, CUcontext context)
{
	struct primary *primary = &primaries[gpu->device];
	lock();
	bool created = records_find(CONTEXTS, (uintptr_t)context);
	unlock();
	if (created || !primary_is(gpu->device, true))
		return;
	lock();
	if (!primary->charged)
		budget_exchange(gpu, 0, gpu->limits.context);
	primary->charged = true;
	unlock();
}

COLD static struct gpu *ask_gpu(CUcontext context)
{
	CUdevice device;
	struct gpu *gpu = DRIVER(cuCtxGetDevice, &device) ? NULL : budget_gpu(device);
	if (!gpu)
		return NULL;
	latest = &primaries[device];
	if (!latest->charged)
		notice_primary(gpu, context);
	return gpu;
}

struct gpu *current_gpu(CUcontext *context)
{
	if (DRIVER(cuCtxGetCurrent, context) || !*context)
		return NULL;
	return latest && *context == latest->context ? latest->gpu : ask_gpu(*context);
}

/* Green contexts have handles of their own, but their memory is the primary context's. */
static bool in_primary(const struct record *record, const void *gpu)
{
	return record->gpu == gpu && !record->end && !records_find(CONTEXTS, record->owner);
}

static bool in_context(const struct record *record, const void *context)
{
	return !record->end && record->owner == (uintptr_t)context;
}

/* After a call that may have ended the primary context. Only the driver knows who else has retained it. */
static void review_primary(struct gpu *gpu, uint64_t mark, bool emptied)
{
	struct primary *primary = &primaries[gpu->device];
	lock();
	uint64_t retains = primary->retains;
	unlock();
	bool ended = primary_is(gpu->device, false);
	lock();
	if (ended || emptied) {
		records_sweep(ADDRESSES, mark, in_primary, gpu);
		records_sweep(ARRAYS, mark, in_primary, gpu);
	}
	if (ended && primary->charged && !primary->retaining && retains == primary->retains) {
		budget_exchange(gpu, gpu->limits.context, 0);
		primary->charged = false;
		primary->context = NULL;
	}
	unlock();
}

/* Threads that start the primary context together pay for it once. */
static bool charge_primary(struct gpu *gpu, struct primary *primary)
{
	if (!primary->charged && charge_or_make_room(gpu, gpu->limits.context)) {
		lock();
		if (primary->charged)
			budget_exchange(gpu, gpu->limits.context, 0);
		primary->charged = true;
		unlock();
	}
	return primary->charged;
}

CUresult primary_retain(cuDevicePrimaryCtxRetain_fn *real, CUcontext *context, CUdevice device)
{
	struct gpu *gpu = budget_gpu(device);
	if (!gpu)
		return real(context, device);
	struct primary *primary = &primaries[device];
	lock();
	primary->gpu = gpu;
	primary->retaining++;
	unlock();
	CUresult result = charge_primary(gpu, primary) ? real(context, device)
						       : budget_refuse(gpu, gpu->limits.context, FOR_A_CONTEXT);
	lock();
	primary->retaining--;
	primary->retains++;
	if (result == CUDA_SUCCESS)
		primary->context = *context;
	unlock();
	if (result != CUDA_SUCCESS)
		review_primary(gpu, 0, false);
	return result;
}

static CUresult end_primary(cuDevicePrimaryCtxRelease_fn *real, CUdevice device, bool empties)
{
	uint64_t mark = records_mark();
	CUresult result = real(device);
	struct gpu *gpu = result == CUDA_SUCCESS ? budget_gpu(device) : NULL;
	if (gpu)
		review_primary(gpu, mark, empties);
	return result;
}

CUresult primary_release(cuDevicePrimaryCtxRelease_fn *real, CUdevice device)
{
	return end_primary(real, device, false);
}

CUresult primary_reset(cuDevicePrimaryCtxReset_fn *real, CUdevice device)
{
	return end_primary(real, device, true);
}

static bool claim_context(struct claim *claim, CUdevice device)
{
	struct gpu *gpu = budget_gpu(device);
	return claim_on(claim, gpu, gpu ? gpu->limits.context : 0, FOR_A_CONTEXT);
}

static CUresult created(const struct claim *claim, CUresult result, const CUcontext *made)
{
	return claim_close(claim, result, CONTEXTS, result ? 0 : (uintptr_t)*made);
}

CUresult context_create(cuCtxCreate_fn *real, CUcontext *made, unsigned flags, CUdevice device)
{
	struct claim claim;
	if (!claim_context(&claim, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&claim, real(made, flags, device), made);
}

CUresult context_create_v3(cuCtxCreate_v3_fn *real, CUcontext *made, CUexecAffinityParam *affinity, int count,
			   unsigned flags, CUdevice device)
{
	struct claim claim;
	if (!claim_context(&claim, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&claim, real(made, affinity, count, flags, device), made);
}

CUresult context_create_v4(cuCtxCreate_v4_fn *real, CUcontext *made, CUctxCreateParams *parameters, unsigned flags,
			   CUdevice device)
{
	struct claim claim;
	if (!claim_context(&claim, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&claim, real(made, parameters, flags, device), made);
}

CUresult context_attach(cuCtxAttach_fn *real, CUcontext *context, unsigned flags)
{
	CUresult result = real(context, flags);
	lock();
	struct record *record = result ? NULL : records_find(CONTEXTS, (uintptr_t)*context);
	if (record)
		record->references++;
	unlock();
	return result;
}

static CUresult end_context(cuCtxDestroy_fn *real, CUcontext context, bool for_every_user)
{
	uint64_t mark = records_mark();
	CUresult result = real(context);
	if (result != CUDA_SUCCESS)
		return result;
	lock();
	struct record *record = records_find(CONTEXTS, (uintptr_t)context);
	bool replaced = record && record->serial > mark;
	if (record && !replaced && for_every_user)
		record->references = 1;
	if (replaced || (record && record->references == 1)) {
		records_sweep(ADDRESSES, mark, in_context, context);
		records_sweep(ARRAYS, mark, in_context, context);
	}
	records_drop_locked(CONTEXTS, (uintptr_t)context, mark);
	unlock();
	return result;
}

CUresult context_destroy(cuCtxDestroy_fn *real, CUcontext context)
{
	return end_context(real, context, true);
}

CUresult context_detach(cuCtxDetach_fn *real, CUcontext context)
{
	return end_context(real, context, false);
}
