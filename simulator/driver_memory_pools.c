/* Stream-ordered pools. A pool grows in pieces, and keeps what is freed until a synchronisation, or beyond
 * that up to its release threshold. Until the synchronisation only the stream that freed it may use it. */
#include <pthread.h>
#include <stdlib.h>

#include "driver.h"

enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH };

struct pool {
	struct pool *next;
	struct location location;
	bool is_managed;
	struct pieces pieces; /* of a pool on a device that is not managed */
	uint64_t reserved, used, threshold;
	uint64_t freed; /* since the last synchronisation */
	CUstream freed_on;
	bool destroyed;
};

static pthread_mutex_t mutex; /* recursive: a pool that cannot grow trims the others */
static struct pool *pools, *growing, *managed_defaults[MAX_CARDS + 1], *defaults[MAX_CARDS], *chosen[MAX_CARDS];

__attribute__((constructor)) static void make_mutex(void)
{
	pthread_mutexattr_t attributes;
	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_RECURSIVE);
	pthread_mutex_init(&mutex, &attributes);
}

static uint64_t in_pieces(uint64_t bytes)
{
	return (bytes + PIECE - 1) / PIECE * PIECE;
}

bool resize_pieces(struct pieces *pieces, CUdevice device, uint64_t bytes)
{
	uint64_t before = pieces->bytes;
	while (pieces->bytes < bytes) {
		uint32_t handle = take_memory(device, PIECE);
		if (!handle)
			break;
		pieces->handles = realloc(pieces->handles, (pieces->bytes / PIECE + 1) * sizeof handle);
		pieces->handles[pieces->bytes / PIECE] = handle;
		pieces->bytes += PIECE;
	}
	bool fits = pieces->bytes >= bytes;
	for (; pieces->bytes > (fits ? in_pieces(bytes) : before); pieces->bytes -= PIECE)
		free_handle(card_of(device), pieces->handles[pieces->bytes / PIECE - 1]);
	return fits;
}

static struct pool *new_pool(struct location location, int type)
{
	struct pool *pool = malloc(sizeof *pool);
	*pool = (struct pool){.next = pools, .location = location, .is_managed = type == MANAGED_TYPE};
	return pools = pool;
}

/* A managed pool without a location counts as if its memory had moved to the first device. */
static bool reserve(struct pool *pool, uint64_t bytes)
{
	bool on_device = pool->location.type == LOCATION_DEVICE, done = true;
	if (on_device && !pool->is_managed) {
		growing = pool;
		done = resize_pieces(&pool->pieces, pool->location.id, bytes);
		growing = NULL;
	} else if (pool->is_managed && (on_device || pool->location.type == LOCATION_NONE)) {
		int card = card_of(on_device ? pool->location.id : 0);
		if (bytes > pool->reserved)
			done = card_take(card, bytes - pool->reserved, UNLISTED);
		else
			card_give(card, pool->reserved - bytes, UNLISTED);
	}
	pool->reserved = done ? bytes : pool->reserved;
	return done;
}

static void trim(struct pool *pool, uint64_t keep)
{
	if (keep >= pool->reserved)
		return;
	keep = in_pieces(keep > pool->used + pool->freed ? keep : pool->used + pool->freed);
	if (keep < pool->reserved)
		reserve(pool, keep);
}

void pools_trim(void)
{
	pthread_mutex_lock(&mutex);
	struct pool *spared = growing;
	for (struct pool *pool = pools; pool; pool = pool->next)
		if (pool != spared && !pool->destroyed)
			trim(pool, 0);
	growing = spared;
	pthread_mutex_unlock(&mutex);
}

static bool take(struct pool *pool, size_t bytes, CUstream stream)
{
	uint64_t reused = stream != pool->freed_on ? 0 : bytes < pool->freed ? bytes : pool->freed;
	uint64_t needed = in_pieces(pool->used + pool->freed + bytes - reused);
	if (needed < bytes || (needed > pool->reserved && !reserve(pool, needed)))
		return false;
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
		defaults[device] = new_pool((struct location){LOCATION_DEVICE, device}, 0);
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

API CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, const struct location *location, int type)
{
	bool on_device = location->type == LOCATION_DEVICE;
	if (type != MANAGED_TYPE)
		return on_device ? cuDeviceGetDefaultMemPool(pool, location->id) : CUDA_ERROR_NOT_SUPPORTED;
	TRY(on_device ? check_device(location->id) : location->type ? CUDA_ERROR_NOT_SUPPORTED : check_started());
	pthread_mutex_lock(&mutex);
	struct pool **own = &managed_defaults[on_device ? location->id : MAX_CARDS];
	*pool = *own = *own ?: new_pool(*location, type);
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuMemGetMemPool(CUmemoryPool *pool, const struct location *location, int type)
{
	return type == MANAGED_TYPE ? cuMemGetDefaultMemPool(pool, location, type)
				    : cuDeviceGetMemPool(pool, location->id);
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
	*pool = new_pool(location, properties->type);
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
