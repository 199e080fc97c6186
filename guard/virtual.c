/* Virtual memory. An allocation is charged to its creator, and lives while it has a handle or a mapping. */
#include "claim.h"
#include "driver.h"
#include "lock.h"
#include "sizes.h"

struct range {
	uint64_t start, end;
};

/* The device is in the properties: NCCL calls this without a context. */
CUresult virtual_create(cuMemCreate_fn *real, CUmemGenericAllocationHandle *handle, size_t bytes,
			const CUmemAllocationProp *properties, unsigned long long flags)
{
	struct claim claim;
	if (!claim_on(&claim, properties ? gpu_at(&properties->location) : NULL, bytes))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(handle, bytes, properties, flags);
	return claim_close(&claim, result, HANDLES, result ? 0 : *handle);
}

static void add_reference(CUmemGenericAllocationHandle handle)
{
	lock();
	struct record *record = records_find(HANDLES, handle);
	if (record)
		record->references++;
	unlock();
}

CUresult virtual_retain(cuMemRetainAllocationHandle_fn *real, CUmemGenericAllocationHandle *handle, void *address)
{
	CUresult result = real(handle, address);
	if (result == CUDA_SUCCESS)
		add_reference(*handle);
	return result;
}

CUresult virtual_release(cuMemRelease_fn *real, CUmemGenericAllocationHandle handle)
{
	uint64_t mark = records_mark();
	CUresult result = real(handle);
	if (result == CUDA_SUCCESS)
		records_drop(HANDLES, handle, mark);
	return result;
}

static void end_mapping(const struct record *mapping)
{
	records_drop_locked(HANDLES, mapping->owner, mapping->serial);
}

/* Mappings of imported and host memory are recorded too, so that a range can be walked from end to end. */
CUresult virtual_map(cuMemMap_fn *real, CUdeviceptr address, size_t bytes, size_t offset,
		     CUmemGenericAllocationHandle handle, unsigned long long flags)
{
	CUresult result = real(address, bytes, offset, handle, flags);
	if (result == CUDA_SUCCESS) {
		add_reference(handle);
		records_add(MAPPINGS, address, NULL, bytes, handle, end_mapping);
	}
	return result;
}

static bool in_range(const struct record *mapping, const void *how)
{
	const struct range *range = how;
	return mapping->key >= range->start && mapping->key < range->end;
}

/* One call may undo many mappings. Only a gap between them costs a search of all. */
CUresult virtual_unmap(cuMemUnmap_fn *real, CUdeviceptr address, size_t bytes)
{
	uint64_t mark = records_mark();
	CUresult result = real(address, bytes);
	if (result != CUDA_SUCCESS)
		return result;
	struct range rest = {address, plus(address, bytes)};
	lock();
	for (struct record *mapping; rest.start < rest.end && (mapping = records_find(MAPPINGS, rest.start));) {
		uint64_t next = plus(rest.start, mapping->bytes);
		if (!records_drop_locked(MAPPINGS, rest.start, mark))
			break;
		rest.start = next;
	}
	if (rest.start < rest.end)
		records_sweep(MAPPINGS, mark, in_range, &rest);
	unlock();
	return result;
}
