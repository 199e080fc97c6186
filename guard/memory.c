/* Plain, managed and pitched memory, and every kind of free by address. */
#include "claim.h"
#include "driver.h"
#include "pools.h"
#include "sizes.h"
#include "speed.h"

enum { USUAL_PITCH = 512 };

HOT CUresult memory_allocate(cuMemAlloc_v2_fn *real, CUdeviceptr *address, size_t bytes)
{
	struct claim claim;
	if (!claim_in_context(&claim, footprint(bytes)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(address, bytes);
	return claim_close(&claim, result, ADDRESSES, result ? 0 : *address);
}

/* Counted whole and against the current GPU, since any of it may move there at any time. */
CUresult memory_allocate_managed(cuMemAllocManaged_fn *real, CUdeviceptr *address, size_t bytes, unsigned flags)
{
	struct claim claim;
	if (!claim_in_context(&claim, footprint(bytes)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(address, bytes, flags);
	return claim_close(&claim, result, ADDRESSES, result ? 0 : *address);
}

/* The usual pitch is charged first, and then the difference to the one that the driver chose. */
CUresult memory_allocate_pitched(cuMemAllocPitch_v2_fn *real, CUdeviceptr *address, size_t *pitch, size_t width,
				 size_t height, unsigned element)
{
	struct claim claim;
	if (!claim_in_context(&claim, footprint(times(round_up(width, USUAL_PITCH), height))))
		return CUDA_ERROR_OUT_OF_MEMORY;
	CUresult result = real(address, pitch, width, height, element);
	if (result != CUDA_SUCCESS || !claim.gpu)
		return claim_close(&claim, result, ADDRESSES, 0);
	uint64_t bytes = footprint(times(*pitch, height));
	if (bytes > claim.bytes && !charge_or_make_room(claim.gpu, bytes - claim.bytes)) {
		DRIVER(cuMemFree_v2, *address);
		*address = 0;
		claim_close(&claim, CUDA_ERROR_OUT_OF_MEMORY, ADDRESSES, 0);
		return budget_refuse(claim.gpu, bytes, "");
	}
	if (bytes > claim.bytes)
		budget_confirm(claim.gpu);
	else
		budget_credit(claim.gpu, claim.bytes - bytes);
	claim.bytes = bytes;
	return claim_close(&claim, result, ADDRESSES, *address);
}

/* Either free takes an address of any origin, and one that is not on record goes to the driver all the same. */
HOT CUresult memory_free(cuMemFree_v2_fn *real, CUdeviceptr address)
{
	uint64_t mark = records_mark();
	CUresult result = real(address);
	if (result == CUDA_SUCCESS) {
		records_drop(ADDRESSES, address, mark);
		pools_review();
	}
	return result;
}

CUresult memory_free_async(cuMemFreeAsync_fn *real, CUdeviceptr address, CUstream stream)
{
	uint64_t mark = records_mark();
	CUresult result = real(address, stream);
	if (result == CUDA_SUCCESS)
		records_drop(ADDRESSES, address, mark);
	return result;
}
