/* Managed memory. It is a mapping of /dev/nvidia-uvm, whose pages the kernel moves to the GPU as they are touched,
 * so it is counted at CUDA's own calls. All of it counts, since any of it may move at any time. */
#include "libcuda.h"

enum { SMALL_BLOCK = 512 };

static _Atomic bool has_managed; /* until then, a free needs no look at the holdings */
static _Atomic word primaries[MAX_GPUS];

/* A pool keeps freed memory up to its release threshold. Its own holding has that charge, until it hands the memory
 * out again, is trimmed or ends. The rest goes at the next synchronisation, and is credited at once. */
LOCKED static void release_to_pool(struct holding *memory, uint64_t threshold)
{
	struct holding *pool = holdings_find(POOLS, memory->owner);
	uint64_t kept = pool && memory->gpu == (pool->gpu ?: memory->gpu) ? minus(threshold, pool->bytes) : 0;
	if ((kept = least(kept, memory->bytes)))
		pool->gpu = memory->gpu, pool->bytes += kept, memory->bytes -= kept;
}

/* Without a GPU nothing is counted, and the driver gives its own answer. It packs small allocations together. */
static CUresult take_managed(struct holding memory, cuda_fn *real, word *address, size_t bytes, word c, word d)
{
	if (!memory.gpu)
		return CALL(real, address, bytes, c, d);
	uint64_t size = bytes > GPU_PAGE / 2 ? round_up(bytes, GPU_PAGE) : round_up(bytes, SMALL_BLOCK);
	lock();
	struct holding *pool = holdings_find(POOLS, memory.owner);
	uint64_t reused = pool ? least(pool->bytes, size) : 0;
	if (pool)
		pool->bytes -= reused;
	unlock();
	bool fits = budget_charge(memory.gpu, size - reused);
	if (!fits)
		note_refusal(memory.gpu, size - reused, FINAL);
	CUresult result = fits ? CALL(real, address, bytes, c, d) : CUDA_ERROR_OUT_OF_MEMORY;
	memory.bytes = fits ? size : reused;
	lock();
	if (result == CUDA_SUCCESS) {
		has_managed = true;
		holdings_add(MANAGED, *address, memory);
		peak_check(memory.gpu);
		note_grant(0); /* which answers no refusal of the kernel's */
	} else {
		pool = holdings_find(POOLS, memory.owner);
		release_to_pool(&memory, pool ? pool->bytes + reused : 0);
		budget_exchange(memory.gpu, memory.bytes, 0);
	}
	unlock();
	return result;
}

CUresult managed_allocate(cuda_fn *real, word *address, size_t bytes, word c, word d)
{
	struct holding memory = {.gpu = current_gpu()};
	DRIVER(cuCtxGetCurrent, &memory.owner);
	return take_managed(memory, real, address, bytes, c, d);
}

/* Where the kernel driver's requests are not recognised, the calls that frameworks allocate by are counted in the
 * same way, and the headroom stands for the context. A framework may have no limit of its own under `view`. */
CUresult plain_allocate(cuda_fn *real, word *address, size_t bytes, word c, word d)
{
	struct gpu *gpu = LIKELY(has_counted) ? NULL : current_gpu();
	if (!gpu)
		return CALL(real, address, bytes, c, d);
	lock();
	if (!gpu->context)
		budget_exchange(gpu, 0, gpu->context = least(plan.headroom, gpu->limits.step / 2));
	unlock();
	return managed_allocate(real, address, bytes, c, d);
}

/* A pool's memory outlives contexts. Without a location, it is charged to the current GPU or to the first. */
CUresult pool_allocate(cuda_fn *real, word *address, size_t bytes, word pool, word stream)
{
	lock();
	const struct holding *managed = holdings_find(POOLS, pool);
	struct gpu *gpu = managed ? managed->gpu : NULL;
	unlock();
	struct holding memory = {.gpu = managed ? gpu ?: current_gpu() ?: gpu_of(0) : NULL, .owner = pool};
	return take_managed(memory, real, address, bytes, pool, stream);
}

CUresult managed_free(cuda_fn *real, word address, word stream)
{
	uint64_t mark = holdings_mark, threshold = 0;
	CUresult result = CALL(real, address, stream);
	if (result != CUDA_SUCCESS || !has_managed)
		return result;
	lock();
	struct holding *memory = holdings_find(MANAGED, address);
	word pool = memory && holdings_find(POOLS, memory->owner) ? memory->owner : 0;
	unlock();
	if (pool)
		DRIVER(cuMemPoolGetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
	lock();
	if ((memory = holdings_find(MANAGED, address)) && memory->serial <= mark)
		release_to_pool(memory, threshold);
	holdings_drop(MANAGED, memory, mark);
	unlock();
	return result;
}

/* A trim spares what was freed since the last synchronisation. */
CUresult pool_trim(cuda_fn *real, word handle, size_t wanted)
{
	CUresult result = CALL(real, handle, wanted);
	if (result != CUDA_SUCCESS || !has_managed)
		return result;
	uint64_t reserved = 0, used = 0;
	DRIVER(cuMemPoolGetAttribute, handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
	DRIVER(cuMemPoolGetAttribute, handle, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
	uint64_t kept = minus(reserved, used);
	lock();
	struct holding *pool = holdings_find(POOLS, handle);
	if (pool && pool->bytes > kept) {
		budget_exchange(pool->gpu, pool->bytes - kept, 0);
		pool->bytes = kept;
	}
	unlock();
	return result;
}

CUresult pool_destroy(cuda_fn *real, word pool)
{
	uint64_t mark = holdings_mark;
	CUresult result = CALL(real, pool);
	lock();
	if (result == CUDA_SUCCESS)
		holdings_drop(POOLS, holdings_find(POOLS, pool), mark);
	unlock();
	return result;
}

/* A pool that is located on the host is the host's memory. */
static CUresult note_pool(CUresult result, const word *pool, const CUmemLocation *location, int type)
{
	int place = result == CUDA_SUCCESS && location ? location->type : CU_MEM_LOCATION_TYPE_NONE;
	bool on_gpu = place == CU_MEM_LOCATION_TYPE_DEVICE || place == LOCALITY_DOMAIN_LOCATION;
	if (result == CUDA_SUCCESS && type == CU_MEM_ALLOCATION_TYPE_MANAGED && (on_gpu || !place)) {
		struct holding holding = {.gpu = on_gpu ? gpu_of(location->id & 0xff) : NULL};
		lock();
		has_managed = true;
		holdings_add(POOLS, *pool, holding);
		unlock();
	}
	return result;
}

CUresult pool_create(cuda_fn *real, word *pool, const CUmemPoolProps *properties)
{
	CUresult result = CALL(real, pool, properties);
	return result ?: note_pool(result, pool, &properties->location, properties->allocType);
}

CUresult pool_get(cuda_fn *real, word *pool, const CUmemLocation *location, int type)
{
	CUresult result = CALL(real, pool, location, type);
	lock();
	bool is_known = result == CUDA_SUCCESS && holdings_find(POOLS, *pool);
	unlock();
	return is_known ? result : note_pool(result, pool, location, type);
}

/* A context takes its managed memory with it. */
static void end_context(word context, uint64_t mark)
{
	lock();
	if (context)
		holdings_sweep(MANAGED, mark, has_same_owner, &(struct holding){.owner = context});
	unlock();
}

/* After cuCtxDetach, a context that has other users is still current. */
CUresult context_destroy(cuda_fn *real, word context)
{
	word mark = holdings_mark, current = 0;
	CUresult result = CALL(real, context);
	DRIVER(cuCtxGetCurrent, &current);
	if (result == CUDA_SUCCESS && current != context)
		end_context(context, mark);
	return result;
}

CUresult primary_retain(cuda_fn *real, word *context, int device)
{
	struct gpu *gpu = gpu_of(device); /* first, so that a refusal names it by CUDA's ordinal */
	CUresult result = context_create(real, (word)context, (word)device, 0, 0, 0);
	if (result == CUDA_SUCCESS && gpu)
		primaries[device] = *context;
	return result;
}

CUresult primary_reset(cuda_fn *real, int device)
{
	uint64_t mark = holdings_mark;
	CUresult result = CALL(real, device);
	if (result == CUDA_SUCCESS && gpu_of(device))
		end_context(primaries[device], mark);
	return result;
}

/* Only the driver knows who else has retained the context. */
CUresult primary_release(cuda_fn *real, int device)
{
	uint64_t mark = holdings_mark;
	CUresult result = CALL(real, device);
	int flags, is_active = true;
	if (result == CUDA_SUCCESS && has_managed && gpu_of(device))
		DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &is_active);
	if (!is_active)
		end_context(primaries[device], mark);
	return result;
}
