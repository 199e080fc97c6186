/* Stream-ordered pools. A pool grows in chunks, and keeps what is freed until a synchronisation, or beyond
 * that up to its release threshold. Until the synchronisation only the stream that freed it may use it. */
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

enum { CHUNK = 32 << 20 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH };

struct pool {
	struct pool *next;
	struct location location;
	uint64_t reserved, used, threshold;
	uint64_t freed; /* since the last synchronisation */
	CUstream freed_on;
	bool destroyed;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct pool *pools, *defaults[MAX_CARDS], *chosen[MAX_CARDS];

static uint64_t in_chunks(uint64_t bytes)
{
	return (bytes + CHUNK - 1) / CHUNK * CHUNK;
}

static struct pool *new_pool(struct location location)
{
	struct pool *pool = malloc(sizeof *pool);
	*pool = (struct pool){.next = pools, .location = location};
	return pools = pool;
}

static void trim(struct pool *pool, uint64_t keep)
{
	if (keep >= pool->reserved)
		return;
	keep = in_chunks(keep > pool->used + pool->freed ? keep : pool->used + pool->freed);
	if (keep >= pool->reserved)
		return;
	if (pool->location.type == LOCATION_DEVICE)
		card_give(card_of(pool->location.id), pool->reserved - keep);
	pool->reserved = keep;
}

static bool take(struct pool *pool, size_t bytes, CUstream stream)
{
	uint64_t reused = stream != pool->freed_on ? 0 : bytes < pool->freed ? bytes : pool->freed;
	uint64_t needed = in_chunks(pool->used + pool->freed + bytes - reused);
	if (needed < bytes)
		return false;
	if (needed > pool->reserved) {
		if (pool->location.type == LOCATION_DEVICE &&
		    !card_take(card_of(pool->location.id), needed - pool->reserved))
			return false;
		pool->reserved = needed;
	}
	pool->used += bytes;
	pool->freed -= reused;
	return true;
}

void pool_take_back(CUmemoryPool pool, size_t bytes, CUstream stream)
{
	pthread_mutex_lock(&mutex);
	pool->used -= bytes;
	if (stream && !pool->destroyed) {
		pool->freed += bytes;
		pool->freed_on = stream;
	} else if (!pool->destroyed || !pool->used) {
		trim(pool, pool->threshold);
	}
	pthread_mutex_unlock(&mutex);
}

void pools_synchronize(void)
{
	pthread_mutex_lock(&mutex);
	for (struct pool *pool = pools; pool; pool = pool->next) {
		pool->freed = 0;
		if (!pool->destroyed)
			trim(pool, pool->threshold);
	}
	pthread_mutex_unlock(&mutex);
}

/* NVIDIA's driver would read freed memory. */
static CUresult check_pool(CUmemoryPool pool)
{
	pthread_mutex_lock(&mutex);
	if (pool && pool->destroyed)
		abort();
	pthread_mutex_unlock(&mutex);
	return pool ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
	ENTER();
	TRY(check_device(device));
	pthread_mutex_lock(&mutex);
	if (!defaults[device])
		defaults[device] = new_pool((struct location){LOCATION_DEVICE, device});
	*pool = defaults[device];
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device)
{
	TRY(cuDeviceGetDefaultMemPool(pool, device));
	pthread_mutex_lock(&mutex);
	if (chosen[device] && !chosen[device]->destroyed)
		*pool = chosen[device];
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool)
{
	TRY(check_device(device));
	TRY(check_pool(pool));
	pthread_mutex_lock(&mutex);
	chosen[device] = pool;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuMemPoolCreate(CUmemoryPool *pool, const struct properties *properties)
{
	ENTER();
	if (!pool || !properties)
		return CUDA_ERROR_INVALID_VALUE;
	struct location location = whole_device(properties->location);
	TRY(location.type == LOCATION_DEVICE ? check_device(location.id) : check_started());
	pthread_mutex_lock(&mutex);
	*pool = new_pool(location);
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

/* Its memory goes when the last allocation from it does. */
API CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
	ENTER();
	TRY(check_pool(pool));
	pthread_mutex_lock(&mutex);
	bool allowed = pool->location.type != LOCATION_DEVICE || pool != defaults[pool->location.id];
	if (allowed) {
		pool->destroyed = true;
		pool->threshold = pool->freed = 0;
		if (!pool->used)
			trim(pool, 0);
	}
	pthread_mutex_unlock(&mutex);
	return allowed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep)
{
	ENTER();
	TRY(check_pool(pool));
	pthread_mutex_lock(&mutex);
	trim(pool, keep);
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuMemPoolSetAttribute(CUmemoryPool pool, int attribute, void *value)
{
	TRY(check_pool(pool));
	pthread_mutex_lock(&mutex);
	if (attribute == RELEASE_THRESHOLD)
		pool->threshold = *(uint64_t *)value;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

/* The high-water marks are the present values, and the policies of reuse are all on. */
API CUresult cuMemPoolGetAttribute(CUmemoryPool pool, int attribute, void *value)
{
	ENTER();
	TRY(check_pool(pool));
	pthread_mutex_lock(&mutex);
	if (attribute < RELEASE_THRESHOLD)
		*(int *)value = 1;
	else if (attribute == RELEASE_THRESHOLD)
		*(uint64_t *)value = pool->threshold;
	else
		*(uint64_t *)value = attribute < USED_NOW ? pool->reserved : pool->used;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuMemPoolSetAccess(CUmemoryPool pool, const void *access UNUSED, size_t count UNUSED)
{
	return check_pool(pool);
}

/* Without a pool, the current one of the stream's device. */
static CUresult allocate_on(CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream)
{
	CUcontext context;
	TRY(stream_context(stream, &context));
	TRY(pool ? check_pool(pool) : cuDeviceGetMemPool(&pool, context->device));
	if (!address)
		return CUDA_ERROR_INVALID_VALUE;
	if (!bytes || capture_allocation(stream, bytes)) {
		*address = bytes ? place_in_pool(NULL, bytes) : 0;
		return CUDA_SUCCESS;
	}
	pthread_mutex_lock(&mutex);
	bool taken = take(pool, bytes, stream);
	pthread_mutex_unlock(&mutex);
	if (!taken)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*address = place_in_pool(pool, bytes);
	return CUDA_SUCCESS;
}

#define WITH_DEFAULT_STREAM(suffix, standard)                                                                   \
	API CUresult cuMemAllocAsync##suffix(CUdeviceptr *address, size_t bytes, CUstream stream)               \
	{                                                                                                       \
		ENTER();                                                                                        \
		return allocate_on(address, bytes, NULL, stream ? stream : standard);                           \
	}                                                                                                       \
	API CUresult cuMemAllocFromPoolAsync##suffix(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,     \
						     CUstream stream)                                           \
	{                                                                                                       \
		ENTER();                                                                                        \
		return pool ? allocate_on(address, bytes, pool, stream ? stream : standard)                     \
			    : CUDA_ERROR_INVALID_VALUE;                                                         \
	}                                                                                                       \
	API CUresult cuMemFreeAsync##suffix(CUdeviceptr address, CUstream stream)                               \
	{                                                                                                       \
		ENTER();                                                                                        \
		return free_address(address, stream ? stream : standard);                                       \
	}

WITH_DEFAULT_STREAM(, LEGACY_STREAM)
WITH_DEFAULT_STREAM(_ptsz, PER_THREAD_DEFAULT_STREAM)
