/* Managed memory. It is a mapping of /dev/nvidia-uvm, whose pages the kernel moves to the GPU as they are touched,
 * so it is counted at CUDA's own calls. All of it counts, since any of it may move at any time. */
#include "libcuda.h"

enum { SMALL_BLOCK = 512 };

static _Atomic bool has_managed; /* until then, a free needs no look at the records */
static _Atomic word primaries[MAX_GPUS];

/* Without a GPU nothing is counted, and the driver gives its own answer. It packs small allocations together. */
static CUresult take_managed(struct record memory, cuda_fn *real, word *address, size_t bytes, word c, word d)
{
	if (!memory.gpu)
		return CALL(real, address, bytes, c, d);
	memory.bytes = bytes > GPU_PAGE / 2 ? round_up(bytes, GPU_PAGE) : round_up(bytes, SMALL_BLOCK);
	if (!budget_charge(memory.gpu, memory.bytes)) {
		note_refusal(memory.gpu, memory.bytes, true);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	CUresult result = CALL(real, address, bytes, c, d);
	lock();
	if (result == CUDA_SUCCESS) {
		has_managed = true;
		records_add(MANAGED, *address, memory);
		peak_check(memory.gpu);
	} else {
		budget_exchange(memory.gpu, memory.bytes, 0);
	}
	unlock();
	return result;
}

CUresult managed_allocate(cuda_fn *real, word *address, size_t bytes, word flags)
{
	struct record memory = {.gpu = current_gpu()};
	DRIVER(cuCtxGetCurrent, &memory.owner);
	return take_managed(memory, real, address, bytes, flags, 0);
}

/* A pool's memory outlives contexts. Without a location, it is charged to the current GPU or to the first. */
CUresult pool_allocate(cuda_fn *real, word *address, size_t bytes, word pool, word stream)
{
	lock();
	const struct record *managed = records_find(POOLS, pool);
	struct gpu *gpu = managed ? managed->gpu : NULL;
	unlock();
	struct record memory = {.gpu = managed ? gpu ?: current_gpu() ?: gpu_of(0) : NULL};
	return take_managed(memory, real, address, bytes, pool, stream);
}

static CUresult end_record(enum kind kind, cuda_fn *real, word key, word stream)
{
	uint64_t mark = records_mark;
	CUresult result = CALL(real, key, stream);
	if (result == CUDA_SUCCESS && has_managed) {
		lock();
		records_drop(kind, records_find(kind, key), mark);
		unlock();
	}
	return result;
}

CUresult managed_free(cuda_fn *real, word address, word stream)
{
	return end_record(MANAGED, real, address, stream);
}

CUresult pool_destroy(cuda_fn *real, word pool)
{
	return end_record(POOLS, real, pool, 0);
}

/* A pool that is located on the host is the host's memory. */
static CUresult note_pool(CUresult result, const word *pool, const CUmemLocation *location, int type)
{
	int place = result == CUDA_SUCCESS && location ? location->type : CU_MEM_LOCATION_TYPE_NONE;
	bool on_gpu = place == CU_MEM_LOCATION_TYPE_DEVICE || place == LOCALITY_DOMAIN_LOCATION;
	if (result == CUDA_SUCCESS && type == CU_MEM_ALLOCATION_TYPE_MANAGED && (on_gpu || !place)) {
		struct record record = {.gpu = on_gpu ? gpu_of(location->id & 0xff) : NULL};
		lock();
		has_managed = true;
		records_add(POOLS, *pool, record);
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
	return note_pool(CALL(real, pool, location, type), pool, location, type);
}

static bool in_context(const struct record *memory, const void *context)
{
	return memory->owner == (word)context;
}

/* A context takes its managed memory with it. */
static void end_context(word context, uint64_t mark)
{
	lock();
	if (context)
		records_sweep(MANAGED, mark, in_context, (const void *)context);
	unlock();
}

/* After cuCtxDetach, a context that has other users is still current. */
CUresult context_destroy(cuda_fn *real, word context)
{
	word mark = records_mark, current = 0;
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
	uint64_t mark = records_mark;
	CUresult result = CALL(real, device);
	if (result == CUDA_SUCCESS && gpu_of(device))
		end_context(primaries[device], mark);
	return result;
}

/* Only the driver knows who else has retained the context. */
CUresult primary_release(cuda_fn *real, int device)
{
	uint64_t mark = records_mark;
	CUresult result = CALL(real, device);
	int flags, is_active = true;
	if (result == CUDA_SUCCESS && has_managed && gpu_of(device))
		DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &is_active);
	if (!is_active)
		end_context(primaries[device], mark);
	return result;
}
