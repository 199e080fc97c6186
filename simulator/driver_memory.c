/* Plain, pitched and managed memory. A device pointer is a host address whose pages are seldom touched. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "driver.h"

enum { BUCKETS = 1 << 15, ALIGNMENT = 512, LARGEST_FROM_HEAP = 64 << 10 };

struct page {
	struct page *next;
	uint32_t handle;
	size_t used;
};

struct block {
	struct block *next;
	CUdeviceptr address;
	size_t bytes;
	CUcontext context; /* NULL: from a pool or a graph, which outlive contexts */
	CUmemoryPool pool;
	uint32_t handle; /* the kernel's. 0: the block is managed, or lies in a page */
	struct page *page;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER, paging = PTHREAD_MUTEX_INITIALIZER;
static struct block *buckets[BUCKETS];

static struct block **bucket(CUdeviceptr address)
{
	return &buckets[address * 0x9E3779B97F4A7C15u >> 49];
}

static CUdeviceptr place(struct block made)
{
	size_t bytes = made.bytes;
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
	*block = made;
	block->next = *bucket(address);
	block->address = address;
	*bucket(address) = block;
	pthread_mutex_unlock(&mutex);
	return address;
}

CUdeviceptr place_in_pool(CUmemoryPool pool, size_t bytes)
{
	return place((struct block){.bytes = bytes, .pool = pool});
}

/* NVIDIA's libcuda asks twice, and its pools give their spare memory up for an allocation that would fail. */
uint32_t take_memory(CUdevice device, uint64_t bytes)
{
	uint32_t handle = ask_for_memory(card_of(device), bytes);
	if (handle)
		return handle;
	pools_trim();
	return ask_for_memory(card_of(device), bytes);
}

static struct page *enter_page(CUcontext context, size_t bytes)
{
	pthread_mutex_lock(&paging);
	struct page *page = context->pages;
	while (page && page->used + bytes > PAGE)
		page = page->next;
	uint32_t handle = page ? 0 : take_memory(context->device, PAGE);
	if (handle) {
		page = malloc(sizeof *page);
		*page = (struct page){context->pages, handle, 0};
		context->pages = page;
	}
	if (page)
		page->used += bytes;
	pthread_mutex_unlock(&paging);
	return page;
}

static void leave_page(CUcontext context, struct page *page, size_t bytes)
{
	pthread_mutex_lock(&paging);
	if (!(page->used -= bytes)) {
		struct page **link = &context->pages;
		while (*link != page)
			link = &(*link)->next;
		*link = page->next;
		free_handle(card_of(context->device), page->handle);
		free(page);
	}
	pthread_mutex_unlock(&paging);
}

/* Blocks of up to half a page share pages. Managed memory counts as if all of it had moved to the card. */
static CUresult allocate_as(CUdeviceptr *address, size_t bytes, bool is_managed)
{
	struct block block = {.bytes = bytes};
	TRY(current_context(&block.context));
	if (!address || !bytes)
		return CUDA_ERROR_INVALID_VALUE;
	CUdevice device = block.context->device;
	if (is_managed	      ? !card_take(card_of(device), bytes, UNLISTED)
	    : bytes > PAGE / 2 ? !(block.handle = take_memory(device, bytes < PAGE ? PAGE : bytes))
			      : !(block.page = enter_page(block.context, bytes)))
		return CUDA_ERROR_OUT_OF_MEMORY;
	*address = place(block);
	return CUDA_SUCCESS;
}

CUresult allocate(CUdeviceptr *address, size_t bytes)
{
	return allocate_as(address, bytes, false);
}

static void discard(struct block **link, CUstream stream)
{
	struct block *block = *link;
	*link = block->next;
	if (block->bytes > LARGEST_FROM_HEAP)
		munmap((void *)block->address, block->bytes);
	if (block->page)
		leave_page(block->context, block->page, block->bytes);
	else if (block->handle)
		free_handle(card_of(block->context->device), block->handle);
	else if (block->context)
		card_give(card_of(block->context->device), block->bytes, UNLISTED);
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

API CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags UNUSED)
{
	ENTER();
	return allocate_as(address, bytes, true);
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
	device_sizes(context->device, free_bytes, total_bytes);
	return CUDA_SUCCESS;
}
