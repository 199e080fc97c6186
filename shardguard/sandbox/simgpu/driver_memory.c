/* Plain, pitched and managed memory. A device pointer is a host address whose pages are seldom touched. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

enum { BUCKETS = 1 << 15, ALIGNMENT = 512, LARGEST_FROM_HEAP = 64 << 10 };

struct block {
	struct block *next;
	CUdeviceptr address;
	size_t bytes;
	CUcontext context; /* NULL: from a pool or a graph, which outlive contexts */
	CUmemoryPool pool;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct block *buckets[BUCKETS];

static struct block **bucket(CUdeviceptr address)
{
	return &buckets[address * 0x9E3779B97F4A7C15u >> 49];
}

static CUdeviceptr place(size_t bytes, CUcontext context, CUmemoryPool pool)
{
	/* Small blocks make no system call, which would drown what a benchmark measures beside them. */
	bool small = bytes <= LARGEST_FROM_HEAP;
	struct block *block = malloc(sizeof *block + (small ? ALIGNMENT + bytes : 0));
	void *start = block + 1;
	if (!small)
		start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (start == MAP_FAILED)
		abort();
	CUdeviceptr address = ((uintptr_t)start + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
	pthread_mutex_lock(&mutex);
	*block = (struct block){*bucket(address), address, bytes, context, pool};
	*bucket(address) = block;
	pthread_mutex_unlock(&mutex);
	return address;
}

CUdeviceptr place_in_pool(CUmemoryPool pool, size_t bytes)
{
	return place(bytes, NULL, pool);
}

CUresult allocate(CUdeviceptr *address, size_t bytes)
{
	CUcontext context;
	TRY(current_context(&context));
	if (!address || !bytes)
		return CUDA_ERROR_INVALID_VALUE;
	if (!card_take(card_of(context->device), bytes))
		return CUDA_ERROR_OUT_OF_MEMORY;
	*address = place(bytes, context, NULL);
	return CUDA_SUCCESS;
}

static void discard(struct block **link, CUstream stream)
{
	struct block *block = *link;
	*link = block->next;
	if (block->bytes > LARGEST_FROM_HEAP)
		munmap((void *)block->address, block->bytes);
	if (block->context)
		card_give(card_of(block->context->device), block->bytes);
	if (block->pool)
		pool_take_back(block->pool, block->bytes, stream);
	free(block);
}

void free_memory_of(CUcontext context)
{
	pthread_mutex_lock(&mutex);
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct block **link = &buckets[i]; *link;)
			if ((*link)->context == context)
				discard(link, NULL);
			else
				link = &(*link)->next;
	pthread_mutex_unlock(&mutex);
}

CUresult free_address(CUdeviceptr address, CUstream stream)
{
	TRY(check_started());
	pthread_mutex_lock(&mutex);
	struct block **link = bucket(address);
	while (*link && (*link)->address != address)
		link = &(*link)->next;
	bool known = *link;
	if (known)
		discard(link, stream);
	pthread_mutex_unlock(&mutex);
	return known || !address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes)
{
	ENTER();
	return allocate(address, bytes);
}

/* Counted as if all of it had moved to the card. */
API CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags UNUSED)
{
	ENTER();
	return allocate(address, bytes);
}

/* The pitch is the driver's secret: for 16-byte elements this one is wider than any card's. */
API CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element)
{
	ENTER();
	size_t step = element == 16 ? 2 * ALIGNMENT : ALIGNMENT, bytes;
	*pitch = (width + step - 1) / step * step;
	return __builtin_mul_overflow(*pitch, height, &bytes) ? CUDA_ERROR_OUT_OF_MEMORY : allocate(address, bytes);
}

API CUresult cuMemFree_v2(CUdeviceptr address)
{
	ENTER();
	return free_address(address, NULL);
}

API CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *bytes, CUdeviceptr address)
{
	struct block found = {0};
	pthread_mutex_lock(&mutex);
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct block *block = buckets[i]; block; block = block->next)
			if (address - block->address < block->bytes)
				found = *block;
	pthread_mutex_unlock(&mutex);
	if (!found.address && !find_mapping(address, &found.address, &found.bytes))
		return CUDA_ERROR_NOT_FOUND;
	if (start)
		*start = found.address;
	if (bytes)
		*bytes = found.bytes;
	return CUDA_SUCCESS;
}

API CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	ENTER();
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
