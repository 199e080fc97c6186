/* Plain and stream-ordered device memory. A device pointer is a host address whose pages are seldom touched. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

enum { BUCKETS = 1 << 15, ALIGNMENT = 512, LARGEST_FROM_HEAP = 64 << 10 };

struct block {
	struct block *next;
	CUdeviceptr address;
	size_t bytes;
	CUdevice device;
	CUcontext context; /* NULL: from a pool, which outlives contexts */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct block *buckets[BUCKETS];

static struct block **bucket(CUdeviceptr address)
{
	return &buckets[address * 0x9E3779B97F4A7C15u >> 49];
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, CUdevice device, CUcontext context)
{
	if (!address || !bytes)
		return CUDA_ERROR_INVALID_VALUE;
	if (!card_take(card_of(device), bytes))
		return CUDA_ERROR_OUT_OF_MEMORY;
	/* Small blocks make no system call, which would drown what a benchmark measures beside them. */
	bool small = bytes <= LARGEST_FROM_HEAP;
	struct block *block = malloc(sizeof *block + (small ? ALIGNMENT + bytes : 0));
	void *start = block + 1;
	if (!small)
		start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (start == MAP_FAILED)
		abort();
	*address = ((uintptr_t)start + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
	pthread_mutex_lock(&mutex);
	*block = (struct block){*bucket(*address), *address, bytes, device, context};
	*bucket(*address) = block;
	pthread_mutex_unlock(&mutex);
	return CUDA_SUCCESS;
}

static void discard(struct block **link)
{
	struct block *block = *link;
	*link = block->next;
	if (block->bytes > LARGEST_FROM_HEAP)
		munmap((void *)block->address, block->bytes);
	card_give(card_of(block->device), block->bytes);
	free(block);
}

void free_memory_of(CUcontext context)
{
	pthread_mutex_lock(&mutex);
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct block **link = &buckets[i]; *link;)
			if ((*link)->context == context)
				discard(link);
			else
				link = &(*link)->next;
	pthread_mutex_unlock(&mutex);
}

API CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes)
{
	CUcontext context;
	TRY(current_context(&context));
	return allocate(address, bytes, context->device, context);
}

API CUresult cuMemFree_v2(CUdeviceptr address)
{
	TRY(check_started());
	pthread_mutex_lock(&mutex);
	struct block **link = bucket(address);
	while (*link && (*link)->address != address)
		link = &(*link)->next;
	bool known = *link;
	if (known)
		discard(link);
	pthread_mutex_unlock(&mutex);
	return known || !address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	CUcontext context;
	TRY(current_context(&context));
	int card = card_of(context->device);
	uint64_t total = machine()->cards[card].total, used = card_used(card);
	if (free_bytes)
		*free_bytes = used < total ? total - used : 0;
	if (total_bytes)
		*total_bytes = total;
	return CUDA_SUCCESS;
}

API CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream UNUSED)
{
	CUcontext context;
	TRY(current_context(&context));
	return allocate(address, bytes, context->device, NULL);
}

API CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream UNUSED)
{
	return cuMemFree_v2(address);
}
