/* Stream-ordered allocation. Whether a pool must grow is the driver's decision, so the likely growth is
 * charged ahead and put right afterwards. */
#include "claim.h"
#include "driver.h"
#include "lock.h"
#include "pools.h"
#include "sizes.h"

struct order {
	CUstream stream; /* never NULL, whose meaning depends on the entry point */
	uint64_t bytes;
	struct pool *pool; /* NULL: nothing is counted */
	uint64_t growth, foreseen; /* what was charged ahead, and the pool's size with it */
};

static struct gpu *stream_gpu(CUstream stream)
{
	CUcontext current = NULL, own;
	struct gpu *gpu = current_gpu(&current);
	if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD || DRIVER(cuStreamGetCtx, stream, &own) ||
	    own == current || DRIVER(cuCtxPushCurrent_v2, own))
		return gpu;
	gpu = current_gpu(&own);
	DRIVER(cuCtxPopCurrent_v2, &own);
	return gpu;
}

static bool is_default_pool(CUmemoryPool handle, CUdevice device, bool *exists)
{
	CUmemoryPool standard;
	*exists = gpu_of(device);
	return *exists && DRIVER(cuDeviceGetDefaultMemPool, &standard, device) == CUDA_SUCCESS && standard == handle;
}

/* A pool that nobody created is a default one: a GPU's, most likely the stream's, or the host's. */
static struct gpu *owner_of(CUmemoryPool handle, struct gpu *likely)
{
	bool exists = true;
	if (likely && is_default_pool(handle, likely->device.ordinal, &exists))
		return likely;
	for (CUdevice device = 0; exists; device++)
		if (is_default_pool(handle, device, &exists))
			return gpu_of(device);
	return NULL;
}

static struct pool *pool_for(CUmemoryPool handle, CUstream stream)
{
	struct pool *pool = pool_find(handle);
	if (pool)
		return pool;
	struct gpu *gpu = stream_gpu(stream);
	if (handle)
		return pool_enter(handle, owner_of(handle, gpu));
	return gpu && !DRIVER(cuDeviceGetMemPool, &handle, gpu->device.ordinal) ? pool_enter(handle, gpu) : NULL;
}

/* In a capture the memory is only promised: a graph takes it at its launch, and is charged at the next
 * synchronisation. What cannot fit is refused now, while it still can be. */
static CUresult promise_to_graph(CUmemoryPool handle, uint64_t bytes)
{
	CUcontext context;
	struct pool *source = pool_find(handle);
	struct gpu *gpu = source ? source->gpu : current_gpu(&context);
	struct pool *graphs = gpu ? pool_enter(NULL, gpu) : NULL;
	if (!graphs)
		return CUDA_SUCCESS;
	lock();
	uint64_t growth = minus(bytes, graphs->reserved);
	unlock();
	if (growth <= budget_left(gpu))
		return CUDA_SUCCESS;
	budget_review(gpu);
	if (growth <= budget_left(gpu) || (pools_trim(gpu) && growth <= budget_left(gpu)))
		return CUDA_SUCCESS;
	return budget_refuse(gpu, bytes, " for a graph");
}

static bool charge_growth(struct order *order)
{
	struct pool *pool = order->pool;
	lock();
	uint64_t spare = pool->undoing ? 0 : minus(pool->reserved + pool->expected, pool->used);
	order->growth = round_up(minus(order->bytes, spare), POOL_CHUNK);
	if (order->growth) {
		unlock();
		if (!budget_charge(pool->gpu, order->growth))
			return false;
		lock();
	}
	pool->expected += order->growth;
	pool->used += order->bytes;
	order->foreseen = pool->reserved + pool->expected;
	unlock();
	return true;
}

static CUresult open_order(struct order *order, CUmemoryPool handle, CUstream stream, uint64_t bytes)
{
	*order = (struct order){.stream = stream, .bytes = bytes};
	CUstreamCaptureStatus status;
	if (!bytes)
		return CUDA_SUCCESS;
	if (DRIVER(cuStreamIsCapturing, stream, &status) == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE)
		return promise_to_graph(handle, bytes);
	struct pool *pool = pool_for(handle, stream);
	if (!pool || !pool->gpu)
		return CUDA_SUCCESS;
	order->pool = pool;
	if (charge_growth(order) || (pools_trim(pool->gpu) && charge_growth(order)))
		return CUDA_SUCCESS;
	return budget_refuse(pool->gpu, bytes, "");
}

static void end_allocation(const struct record *record)
{
	pool_take_back((struct pool *)(uintptr_t)record->owner, record->bytes);
}

/* The pool could not use its spare memory, and grew past the budget. Only after a wait will it shrink. */
static void undo(const struct order *order, CUdeviceptr address)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
	DRIVER(cuMemFreeAsync, address, order->stream);
	DRIVER(cuStreamSynchronize, order->stream);
	DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
	pool_shrink(order->pool);
}

static CUresult close_order(const struct order *order, CUresult result, CUdeviceptr *address)
{
	struct pool *pool = order->pool;
	if (!pool)
		return result;
	struct gpu *gpu = pool->gpu;
	pool_measure(pool, order->growth);
	if (order->growth)
		budget_confirm(gpu);
	lock();
	bool surprised = result == CUDA_SUCCESS && pool->reserved > order->foreseen;
	uint64_t counted_twice = pool->expected; /* other threads' growth, if the measurement has seen it */
	pool->undoing += surprised;
	unlock();
	bool refused = surprised && budget_exceeded(gpu, counted_twice) &&
		       (!pools_trim(gpu) || budget_exceeded(gpu, counted_twice));
	if (refused) {
		undo(order, *address);
		*address = 0;
	} else if (result == CUDA_SUCCESS) {
		records_add(ADDRESSES, *address, gpu, order->bytes, (uintptr_t)pool, end_allocation);
	}
	if (surprised || result != CUDA_SUCCESS) {
		lock();
		pool->undoing -= surprised;
		if (refused || result != CUDA_SUCCESS)
			pool_take_back(pool, order->bytes);
		unlock();
	}
	return refused ? budget_refuse(gpu, order->bytes, "") : result;
}

static CUresult allocate(cuMemAllocAsync_fn *real, CUdeviceptr *address, size_t bytes, CUstream stream,
			 CUstream standard)
{
	struct order order;
	CUresult refusal = open_order(&order, NULL, stream ? stream : standard, bytes);
	return refusal ? refusal : close_order(&order, real(address, bytes, stream), address);
}

static CUresult allocate_from(cuMemAllocFromPoolAsync_fn *real, CUdeviceptr *address, size_t bytes,
			      CUmemoryPool pool, CUstream stream, CUstream standard)
{
	struct order order;
	CUresult refusal = open_order(&order, pool, stream ? stream : standard, pool ? bytes : 0);
	return refusal ? refusal : close_order(&order, real(address, bytes, pool, stream), address);
}

CUresult stream_allocate(cuMemAllocAsync_fn *real, CUdeviceptr *address, size_t bytes, CUstream stream)
{
	return allocate(real, address, bytes, stream, CU_STREAM_LEGACY);
}

CUresult stream_allocate_ptsz(cuMemAllocAsync_fn *real, CUdeviceptr *address, size_t bytes, CUstream stream)
{
	return allocate(real, address, bytes, stream, CU_STREAM_PER_THREAD);
}

CUresult stream_allocate_from(cuMemAllocFromPoolAsync_fn *real, CUdeviceptr *address, size_t bytes,
			      CUmemoryPool pool, CUstream stream)
{
	return allocate_from(real, address, bytes, pool, stream, CU_STREAM_LEGACY);
}

CUresult stream_allocate_from_ptsz(cuMemAllocFromPoolAsync_fn *real, CUdeviceptr *address, size_t bytes,
				   CUmemoryPool pool, CUstream stream)
{
	return allocate_from(real, address, bytes, pool, stream, CU_STREAM_PER_THREAD);
}
