#include "pools.h"

#include "driver.h"
#include "lock.h"
#include "message.h"
#include "sizes.h"
#include "speed.h"

enum { MAX_POOLS = 4096 };

COLD_DATA static struct pool pools[MAX_POOLS];
static _Atomic int pool_extent; /* no pool from here on was ever entered */
static uint64_t measurements;

void pools_forget(void)
{
	pool_extent = 0;
}

static struct pool *find_open(CUmemoryPool handle, const struct gpu *gpu)
{
	for (struct pool *pool = pools; pool < pools + pool_extent; pool++)
		if (pool->state == OPEN && pool->handle == handle && (handle || pool->gpu == gpu))
			return pool;
	return NULL;
}

struct pool *pool_find(CUmemoryPool handle)
{
	lock();
	struct pool *pool = handle ? find_open(handle, NULL) : NULL;
	unlock();
	return pool;
}

struct pool *pool_enter(CUmemoryPool handle, struct gpu *gpu)
{
	lock();
	struct pool *pool = find_open(handle, gpu);
	for (int i = 0; !pool && i < MAX_POOLS; i++) {
		if (i < pool_extent && pools[i].state != VACANT)
			continue;
		pool = &pools[i];
		*pool = (struct pool){.state = OPEN, .handle = handle, .gpu = gpu};
		if (i == pool_extent)
			pool_extent++;
	}
	unlock();
	if (!pool)
		SAY_ONCE("the driver layer counts %d memory pools in a process, and this one has more", MAX_POOLS);
	return pool;
}

/* A destroyed pool keeps its memory until the last allocation from it is freed. */
void pool_take_back(struct pool *pool, uint64_t bytes)
{
	pool->used -= bytes;
	if (pool->state == DESTROYED && !pool->used) {
		if (pool->gpu)
			budget_exchange(pool->gpu, pool->reserved, 0);
		pool->state = VACANT;
	}
}

/* While another stream is being captured, the driver would take our calls for the program's mistakes. */
static void exchange_capture_mode(CUstreamCaptureMode *mode)
{
	DRIVER(cuThreadExchangeStreamCaptureMode, mode);
}

static CUresult ask_reserved(const struct pool *pool, cuuint64_t *bytes)
{
	if (pool->handle)
		return DRIVER(cuMemPoolGetAttribute, pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, bytes);
	CUdevice device = pool->gpu->device.ordinal;
	return DRIVER(cuDeviceGetGraphMemAttribute, device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, bytes);
}

/* Called with the lock held, and lets go of it meanwhile. Every change to a pool is followed by a
 * measurement, so the one that began last has seen them all, whichever ends last. */
static void visit(struct pool *pool, bool trim, uint64_t expected)
{
	uint64_t number = ++measurements;
	cuuint64_t bytes;
	bool measured = false;
	if (pool->state == OPEN) {
		pool->visitors++;
		unlock();
		CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
		exchange_capture_mode(&mode);
		/* Graph memory is left alone: the next launch would take it back, and could not be refused. */
		if (trim && pool->handle)
			DRIVER(cuMemPoolTrimTo, pool->handle, 0);
		measured = ask_reserved(pool, &bytes) == CUDA_SUCCESS;
		exchange_capture_mode(&mode);
		lock();
		pool->visitors--;
	}
	if (!measured)
		bytes = pool->reserved + expected;
	else if (number < pool->measurement)
		bytes = pool->reserved;
	else
		pool->measurement = number;
	budget_exchange(pool->gpu, pool->reserved + expected, bytes);
	pool->reserved = bytes;
	pool->expected -= expected;
}

void pool_measure(struct pool *pool, uint64_t expected)
{
	lock();
	visit(pool, false, expected);
	unlock();
}

void pool_shrink(struct pool *pool)
{
	lock();
	visit(pool, true, 0);
	unlock();
}

static bool has_slack(const struct pool *pool)
{
	return pool->state == OPEN && pool->gpu && (!pool->handle || pool->reserved > pool->used);
}

COLD static void review(void)
{
	lock();
	for (struct pool *pool = pools; pool < pools + pool_extent; pool++)
		if (has_slack(pool))
			visit(pool, false, 0);
	unlock();
}

void pools_review(void)
{
	if (pool_extent)
		review();
}

COLD bool pools_trim(struct gpu *gpu)
{
	bool any = false;
	lock();
	for (struct pool *pool = pools; pool < pools + pool_extent; pool++) {
		if (has_slack(pool) && pool->gpu == gpu) {
			visit(pool, true, 0);
			any = true;
		}
	}
	unlock();
	return any;
}

CUresult pool_create(cuMemPoolCreate_fn *real, CUmemoryPool *handle, const CUmemPoolProps *properties)
{
	CUresult result = real(handle, properties);
	if (result == CUDA_SUCCESS)
		pool_enter(*handle, gpu_at(&properties->location));
	return result;
}

CUresult pool_destroy(cuMemPoolDestroy_fn *real, CUmemoryPool handle)
{
	struct pool *pool = pool_find(handle);
	if (!pool)
		return real(handle);
	/* The program cannot know that another of its threads is asking about this pool on our behalf. */
	lock();
	for (pool->state = CLOSING; pool->visitors; lock()) {
		unlock();
		nap(1);
	}
	unlock();
	CUresult result = real(handle);
	lock();
	pool->state = result == CUDA_SUCCESS ? DESTROYED : OPEN;
	pool_take_back(pool, 0);
	unlock();
	return result;
}

static CUresult reviewed(CUresult result)
{
	pools_review();
	return result;
}

CUresult pool_trim(cuMemPoolTrimTo_fn *real, CUmemoryPool pool, size_t keep)
{
	return reviewed(real(pool, keep));
}

CUresult graph_memory_trim(cuDeviceGraphMemTrim_fn *real, CUdevice device)
{
	return reviewed(real(device));
}

CUresult synchronize(cuCtxSynchronize_fn *real)
{
	return reviewed(real());
}

CUresult synchronize_context(cuCtxSynchronize_v2_fn *real, CUcontext context)
{
	return reviewed(real(context));
}

CUresult synchronize_event(cuEventSynchronize_fn *real, CUevent event)
{
	return reviewed(real(event));
}

CUresult synchronize_stream(cuStreamSynchronize_fn *real, CUstream stream)
{
	return reviewed(real(stream));
}
