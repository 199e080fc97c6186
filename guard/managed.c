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
	LOCK_FOR_SCOPE();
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

void memory_freed(uint64_t mark, word address)
{
	uint64_t threshold = 0;
	if (!has_managed)
		return;
	lock();
	struct holding *memory = holdings_find(MANAGED, address);
	word pool = memory && holdings_find(POOLS, memory->owner) ? memory->owner : 0;
	unlock();
	if (pool)
		DRIVER(cuMemPoolGetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
	LOCK_FOR_SCOPE();
	if ((memory = holdings_find(MANAGED, address)) && memory->serial <= mark)
		release_to_pool(memory, threshold);
	holdings_drop(MANAGED, memory, mark);
}

/* A trim spares what was freed since the last synchronisation. */
void pool_trimmed(uint64_t mark UNUSED, word handle)
{
	uint64_t reserved = 0, used = 0;
	if (!has_managed)
		return;
	DRIVER(cuMemPoolGetAttribute, handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
	DRIVER(cuMemPoolGetAttribute, handle, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used);
	uint64_t kept = minus(reserved, used);
	LOCK_FOR_SCOPE();
	struct holding *pool = holdings_find(POOLS, handle);
	if (pool && pool->bytes > kept) {
		budget_exchange(pool->gpu, pool->bytes - kept, 0);
		pool->bytes = kept;
	}
}

void pool_destroyed(uint64_t mark, word pool)
{
	LOCK_FOR_SCOPE();
	holdings_drop(POOLS, holdings_find(POOLS, pool), mark);
}

/* A pool that is located on the host is the host's memory. */
void pool_found(uint64_t mark UNUSED, const word *pool, const CUmemLocation *location, int type)
{
	int place = location ? location->type : CU_MEM_LOCATION_TYPE_NONE;
	bool on_gpu = place == CU_MEM_LOCATION_TYPE_DEVICE || place == LOCALITY_DOMAIN_LOCATION;
	if (type != CU_MEM_ALLOCATION_TYPE_MANAGED || (place && !on_gpu))
		return;
	struct holding holding = {.gpu = on_gpu ? gpu_of(location->id & 0xff) : NULL};
	LOCK_FOR_SCOPE();
	has_managed = true;
	if (!holdings_find(POOLS, *pool))
		holdings_add(POOLS, *pool, holding);
}

/* It may have the handle of a pool that another thread is still destroying. */
void pool_created(uint64_t mark, const word *pool, const CUmemPoolProps *properties)
{
	pool_destroyed(UINT64_MAX, *pool);
	pool_found(mark, pool, &properties->location, properties->allocType);
}

/* A context takes its managed memory with it. */
static void end_context(word context, uint64_t mark)
{
	LOCK_FOR_SCOPE();
	if (context)
		holdings_sweep(MANAGED, mark, has_same_owner, &(struct holding){.owner = context});
}

/* After cuCtxDetach, a context that has other users is still current. */
void context_destroyed(uint64_t mark, word context)
{
	word current = 0;
	DRIVER(cuCtxGetCurrent, &current);
	if (current != context)
		end_context(context, mark);
}

CUresult primary_retain(cuda_fn *real, word *context, int device)
{
	struct gpu *gpu = gpu_of(device); /* first, so that a refusal names it by CUDA's ordinal */
	CUresult result = context_create(real, (word)context, (word)device, 0, 0, 0);
	if (result == CUDA_SUCCESS && gpu)
		primaries[device] = *context;
	return result;
}

void primary_reset(uint64_t mark, int device)
{
	if (gpu_of(device))
		end_context(primaries[device], mark);
}

/* Only the driver knows who else has retained the context. */
void primary_released(uint64_t mark, int device)
{
	int flags, is_active = true;
	if (has_managed && gpu_of(device))
		DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &is_active);
	if (!is_active)
		primary_reset(mark, device);
}
