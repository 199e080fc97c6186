/* Virtual memory: an allocation lives until it is released and unmapped. A reserved range is readable and
 * writable at once, and mapping only keeps the books. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

enum { GRANULARITY = 2 << 20 };

struct allocation {
	struct properties properties;
	size_t bytes;
	int references;
	uint32_t handle; /* the kernel's */
};

struct mapping {
	struct mapping *next;
	CUdeviceptr address;
	size_t bytes;
	struct allocation *allocation;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct mapping *mappings;

static void drop(struct allocation *allocation)
{
	if (--allocation->references)
		return;
	struct location location = whole_device(allocation->properties.location);
	if (location.type == LOCATION_DEVICE)
		free_handle(card_of(location.id), allocation->handle);
	free(allocation);
}

static struct mapping *overlapping(CUdeviceptr address, size_t bytes)
{
	struct mapping *found = mappings;
	while (found && (found->address >= address + bytes || found->address + found->bytes <= address))
		found = found->next;
	return found;
}

bool find_mapping(CUdeviceptr address, CUdeviceptr *start, size_t *bytes)
{
	pthread_mutex_lock(&mutex);
	struct mapping *found = overlapping(address, 1);
	if (found) {
		*start = found->address;
		*bytes = found->bytes;
	}
	pthread_mutex_unlock(&mutex);
	return found;
}

API CUresult cuMemGetAllocationGranularity(size_t *bytes, const void *properties UNUSED, int option UNUSED)
{
	*bytes = GRANULARITY;
	return CUDA_SUCCESS;
}

API CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint UNUSED,
				 unsigned long long flags UNUSED)
{
	alignment = alignment > GRANULARITY ? alignment : GRANULARITY;
	int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
	char *start = mmap(NULL, bytes + alignment, PROT_READ | PROT_WRITE, kind, -1, 0);
	if (start == MAP_FAILED)
		return CUDA_ERROR_OUT_OF_MEMORY;
	size_t before = -(uintptr_t)start % alignment;
	munmap(start, before);
	munmap(start + before + bytes, alignment - before);
	*address = (uintptr_t)start + before;
	return CUDA_SUCCESS;
}

API CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes)
{
	return munmap((void *)address, bytes) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* Needs no context. */
API CUresult cuMemCreate(struct allocation **created, size_t bytes, const struct properties *properties,
			 unsigned long long flags UNUSED)
{
	ENTER();
	TRY(check_started());
	if (!created || !properties || !bytes || bytes % GRANULARITY)
		return CUDA_ERROR_INVALID_VALUE;
	struct location location = whole_device(properties->location);
	uint32_t handle = 0;
	if (location.type == LOCATION_DEVICE) {
		TRY(check_device(location.id));
		if (!(handle = take_memory(location.id, bytes)))
			return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*created = malloc(sizeof **created);
	**created = (struct allocation){*properties, bytes, 1, handle};
	return CUDA_SUCCESS;
}

API CUresult cuMemRelease(struct allocation *allocation)
{
	ENTER();
	if (!allocation)
		return CUDA_ERROR_INVALID_VALUE;
	pthread_mutex_lock(&mutex);
	drop(allocation);
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

API CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, struct allocation *allocation,
		      unsigned long long flags UNUSED)
{
	ENTER();
	pthread_mutex_lock(&mutex);
	bool valid = allocation && bytes && offset + bytes <= allocation->bytes && !overlapping(address, bytes);
	if (valid) {
		struct mapping *mapping = malloc(sizeof *mapping);
		*mapping = (struct mapping){mappings, address, bytes, allocation};
		mappings = mapping;
		allocation->references++;
	}
	pthread_mutex_unlock(&mutex);
	return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* One call may undo several mappings. */
API CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
	ENTER();
	CUresult result = CUDA_ERROR_INVALID_VALUE;
	pthread_mutex_lock(&mutex);
	for (struct mapping **link = &mappings, *mapping; (mapping = *link);) {
		if (mapping->address < address || mapping->address + mapping->bytes > address + bytes) {
			link = &mapping->next;
			continue;
		}
		*link = mapping->next;
		drop(mapping->allocation);
		free(mapping);
		result = CUDA_SUCCESS;
	}
	pthread_mutex_unlock(&mutex);
	return result;
}

API CUresult cuMemRetainAllocationHandle(struct allocation **allocation, void *address)
{
	ENTER();
	pthread_mutex_lock(&mutex);
	struct mapping *found = overlapping((uintptr_t)address, 1);
	if (found) {
		*allocation = found->allocation;
		found->allocation->references++;
	}
	pthread_mutex_unlock(&mutex);
	return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuMemGetAllocationPropertiesFromHandle(struct properties *properties, struct allocation *allocation)
{
	*properties = allocation->properties;
	return CUDA_SUCCESS;
}

API CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes UNUSED, const void *access UNUSED, size_t count UNUSED)
{
	return find_mapping(address, &address, &bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
