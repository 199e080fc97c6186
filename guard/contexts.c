/* The life of contexts. One takes its plain memory and its arrays with it when it ends. */
#include <string.h>

#include "claim.h"
#include "context_cost.h"
#include "driver.h"
#include "lock.h"
#include "speed.h"

static struct primary {
	_Atomic bool charged;
	bool starting; /* a thread is making it */
	uint64_t bytes; /* its charge */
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
	struct primary *primary = &primaries[gpu->device.ordinal];
	lock();
	bool created = records_find(CONTEXTS, (uintptr_t)context);
	unlock();
	if (created || !primary_is(gpu->device.ordinal, true))
		return;
	lock();
	if (!primary->charged && !primary->starting) {
		primary->bytes = context_charge_flat(gpu);
		primary->charged = true;
	}
	unlock();
}

COLD static struct gpu *ask_gpu(CUcontext context)
{
	CUdevice device;
	struct gpu *gpu = DRIVER(cuCtxGetDevice, &device) ? NULL : gpu_of(device);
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
	struct primary *primary = &primaries[gpu->device.ordinal];
	lock();
	uint64_t retains = primary->retains;
	unlock();
	bool ended = primary_is(gpu->device.ordinal, false);
	lock();
	if (ended || emptied) {
		records_sweep(ADDRESSES, mark, in_primary, gpu);
		records_sweep(ARRAYS, mark, in_primary, gpu);
	}
	if (ended && primary->charged && !primary->retaining && retains == primary->retains) {
		context_credit(gpu, primary->bytes);
		primary->charged = false;
		primary->context = NULL;
	}
	unlock();
}

static CUresult start_primary(cuDevicePrimaryCtxRetain_fn *real, CUcontext *context, struct gpu *gpu, uint64_t *bytes)
{
	struct context_cost cost;
	if (!context_reserve(&cost, gpu))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUdevice device = gpu->device.ordinal;
	CUresult result = real(context, device);
	if (result != CUDA_SUCCESS) {
		context_cancel(&cost);
	} else if (!context_settle(&cost)) {
		if (DRIVER(cuDevicePrimaryCtxRelease_v2, device) == CUDA_ERROR_NOT_FOUND)
			DRIVER(cuDevicePrimaryCtxRelease, device);
		*context = NULL;
		result = context_refuse(&cost);
	}
	*bytes = cost.bytes;
	return result;
}

/* Of the threads that start the primary context together, one makes it and pays. The others wait, as they
 * would in the driver, because one that held it would keep it alive after a refusal. */
CUresult primary_retain(cuDevicePrimaryCtxRetain_fn *real, CUcontext *context, CUdevice device)
{
	struct gpu *gpu = gpu_of(device);
	if (!gpu)
		return real(context, device);
	struct primary *primary = &primaries[device];
	for (lock(); primary->starting; lock()) {
		unlock();
		nap(NAPS_PER_MILLISECOND);
	}
	bool starts = primary->starting = !primary->charged;
	primary->gpu = gpu;
	primary->retaining++;
	unlock();
	uint64_t bytes = 0;
	CUresult result = starts ? start_primary(real, context, gpu, &bytes) : real(context, device);
	lock();
	primary->retaining--;
	primary->retains++;
	if (starts) {
		primary->starting = false;
		primary->bytes = bytes;
		primary->charged = result == CUDA_SUCCESS;
	}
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
	struct gpu *gpu = result == CUDA_SUCCESS ? gpu_of(device) : NULL;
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

/* For a device that the driver does not know, nothing is reserved, and the error is the driver's. */
static bool reserve_on(struct context_cost *cost, CUdevice device)
{
	cost->gpu = gpu_of(device);
	return !cost->gpu || context_reserve(cost, cost->gpu);
}

static void end_created(const struct record *context)
{
	context_credit(context->gpu, context->bytes);
}

static CUresult created(struct context_cost *cost, CUresult result, CUcontext *made)
{
	if (!cost->gpu)
		return result;
	if (result != CUDA_SUCCESS) {
		context_cancel(cost);
	} else if (context_settle(cost)) {
		records_add(CONTEXTS, (uintptr_t)*made, cost->gpu, cost->bytes, 0, end_created);
	} else {
		DRIVER(cuCtxDestroy_v2, *made); /* which also pops it */
		*made = NULL;
		result = context_refuse(cost);
	}
	return result;
}

CUresult context_create(cuCtxCreate_fn *real, CUcontext *made, unsigned flags, CUdevice device)
{
	struct context_cost cost;
	if (!reserve_on(&cost, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&cost, real(made, flags, device), made);
}

CUresult context_create_v3(cuCtxCreate_v3_fn *real, CUcontext *made, CUexecAffinityParam *affinity, int count,
			   unsigned flags, CUdevice device)
{
	struct context_cost cost;
	if (!reserve_on(&cost, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&cost, real(made, affinity, count, flags, device), made);
}

CUresult context_create_v4(cuCtxCreate_v4_fn *real, CUcontext *made, CUctxCreateParams *parameters, unsigned flags,
			   CUdevice device)
{
	struct context_cost cost;
	if (!reserve_on(&cost, device))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return created(&cost, real(made, parameters, flags, device), made);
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
