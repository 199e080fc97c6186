/* Counts the kernel driver's objects that hold GPU memory. */
#include "kernel.h"

/* The kernel keeps memory for a process's channels, which NVML charges to nobody: 8.8 MiB on an H200. Unless the
 * process pays for it, the budgets of a full card add up to more than the card has. */
enum { CHANNELS_BYTES = 10 << 20, SMALL_PAGE = 64 << 10 };

_Atomic bool has_counted;

/* An allocation, in whichever request it came. The kernel writes through the pointers. */
struct order {
	uint32_t client, parent, class, *handle, *status;
	uint64_t foreseen; /* bytes */
	const uint64_t *granted; /* NULL: as foreseen */
};

/* As memmgrDeterminePageSize chooses. A guess that is off is put right after the call. */
static uint64_t in_pages(uint64_t size, uint32_t attributes)
{
	bool huge = size >= GPU_PAGE || (attributes >> PAGE_SIZE_SHIFT & 3) == HUGE_PAGES;
	return huge ? round_up(size, GPU_PAGE) : round_up(size, SMALL_PAGE);
}

static void close_channels(const struct holding *group)
{
	budget_exchange(group->gpu, --group->gpu->channel_groups ? 0 : CHANNELS_BYTES, 0);
	holdings_drop(CONTEXTS, holdings_find(CONTEXTS, group->key), UINT64_MAX);
}

static void keep(const struct order *order, struct holding holding)
{
	LOCK_FOR_SCOPE();
	if (order->class == CLASS_CHANNEL_GROUP) {
		budget_exchange(holding.gpu, holding.bytes, holding.gpu->channel_groups++ ? 0 : CHANNELS_BYTES);
		holding.end = close_channels;
	} else {
		atomic_store_explicit(&has_counted, true, memory_order_relaxed);
	}
	holdings_add(OBJECTS, OBJECT_KEY(order->client, *order->handle), holding);
	peak_check(holding.gpu);
	note_grant(holding.bytes);
}

COLD static int refuse(const struct order *order, struct gpu *gpu, uint64_t bytes)
{
	note_refusal(gpu, bytes, BY_BUDGET);
	*order->status = STATUS_NO_MEMORY;
	return 0;
}

/* Charges what the kernel gave in place of what was foreseen. If that does not fit, the memory goes back. */
COLD static bool correct(const struct call *call, const struct order *order, struct gpu *gpu, uint64_t bytes)
{
	bool fits = budget_charge(gpu, minus(bytes, order->foreseen));
	struct kernel_free undo = {{order->client, order->parent, *order->handle}, 0};
	if (!fits)
		kernel_ask(call, ESC_FREE, &undo, sizeof undo);
	budget_credit(gpu, fits ? minus(order->foreseen, bytes) : order->foreseen);
	return fits;
}

static int allocate(const struct call *call, struct order order)
{
	lock();
	const struct holding *device = device_of(order.client, order.parent);
	struct gpu *gpu = device ? device->gpu : NULL;
	if (gpu && order.class == CLASS_SYSTEM_MEMORY && !gpu->device.is_unified)
		gpu = NULL;
	if (gpu && order.class == CLASS_CHANNEL_GROUP && !gpu->channel_groups)
		order.foreseen = CHANNELS_BYTES;
	struct holding holding = {.gpu = gpu, .parent = order.parent, .device = gpu ? device->device : 0};
	bool is_charged = !gpu || budget_charge_quickly(gpu, order.foreseen);
	unlock();
	if (!is_charged && !budget_charge(gpu, order.foreseen))
		return refuse(&order, gpu, order.foreseen);

	int result = pass_on(call);
	bool is_made = !result && !*order.status;
	if (!gpu && is_made && order.class == CLASS_VIDEO_MEMORY)
		report_uncounted();
	if (gpu && !is_made) {
		int error = errno;
		budget_credit(gpu, order.foreseen);
		bool has_neighbours = gpu->limits.share->job < gpu->limits.share->total;
		if (!result && *order.status == STATUS_NO_MEMORY && order.foreseen && has_neighbours)
			note_refusal(gpu, order.foreseen, BY_CARD);
		errno = error;
	}
	if (!gpu || !is_made)
		return result;
	holding.bytes = order.granted ? *order.granted : order.foreseen;
	if (holding.bytes != order.foreseen && !correct(call, &order, gpu, holding.bytes))
		return refuse(&order, gpu, holding.bytes);
	keep(&order, holding);
	return result;
}

/* The library asks nothing of a device that has not accepted one of these requests from the program. */
COLD static int open_object(const struct call *call, const struct kernel_alloc *request, unsigned size)
{
	uint32_t class = request->class;
	int result = pass_on(call);
	bool is_instance = class == CLASS_GPU_INSTANCE || class == CLASS_COMPUTE_INSTANCE;
	if (result || !(is_instance || class == CLASS_SUBDEVICE || class == CLASS_VIDEO_MEMORY))
		return result;
	const uint32_t *status = kernel_status(call, size);
	if (class == CLASS_VIDEO_MEMORY && !(status && *status))
		report_uncounted();
	else if (status && !*status)
		is_instance ? enter_instance(call, request->object, class) : open_subdevice(call, request->object);
	return result;
}

int kernel_allocates(const struct call *call, struct kernel_alloc *request, unsigned size)
{
	struct kernel_object *object = &request->object;
	struct order order = {object->client, object->parent, request->class, .handle = &object->handle};
	struct kernel_memory *memory = request->parameters;
	bool is_memory = (order.class == CLASS_VIDEO_MEMORY || order.class == CLASS_SYSTEM_MEMORY) && memory;
	if ((is_memory || order.class == CLASS_CHANNEL_GROUP) &&
	    (size == USUAL_ALLOC || copy_of_device(order.client, order.parent).serial))
		order.status = kernel_status(call, size);
	if (order.status && is_memory) {
		order.foreseen = in_pages(memory->size, memory->attributes);
		order.granted = &memory->size;
	}
	return order.status ? allocate(call, order) : open_object(call, request, size);
}

COLD int kernel_allocates_memory(const struct call *call, struct kernel_alloc_memory *request)
{
	struct order order = {request->object.client, request->object.parent, request->class, &request->object.handle,
			      &request->status, .foreseen = plus(request->last_byte, 1)};
	return order.class == CLASS_SYSTEM_MEMORY ? allocate(call, order) : pass_on(call);
}

/* The kernel works out the size of a surface itself, so that is charged after the call. */
COLD int kernel_uses_heap(const struct call *call, struct kernel_heap *request)
{
	uint32_t function = request->function;
	bool is_sized = function == HEAP_SIZE || function == HEAP_RANGE;
	if (function == HEAP_FREE)
		return kernel_frees(call, (struct kernel_object){request->client, 0, request->handle},
				    &request->status);
	if (!(is_sized || function == HEAP_TILED || function == HEAP_SURFACE) || request->flags & ONLY_VIRTUAL)
		return pass_on(call);
	uint32_t attributes = request->words[is_sized ? 0 : function == HEAP_TILED ? 2 : 3];
	uint64_t *size = function == HEAP_RANGE ? &request->range_size : &request->size;
	uint32_t class = attributes >> LOCATION_SHIFT & 3 ? CLASS_SYSTEM_MEMORY : CLASS_VIDEO_MEMORY;
	return allocate(call, (struct order){request->client, request->parent, class, &request->handle,
					     &request->status, is_sized ? in_pages(*size, attributes) : 0, size});
}

static bool goes_with(const struct holding *holding, const void *freed)
{
	const struct kernel_object *object = freed;
	return holding->key >> 32 == object->client &&
	       (object->handle == object->client || object->handle == holding->parent ||
		object->handle == holding->device);
}

int kernel_frees(const struct call *call, struct kernel_object object, const uint32_t *status)
{
	uint64_t mark = holdings_mark;
	int result = pass_on(call);
	if (result || *status)
		return result;
	LOCK_FOR_SCOPE();
	struct holding *holding = holdings_find(OBJECTS, OBJECT_KEY(object.client, object.handle));
	bool has_children = object.handle == object.client || (holding && holding->class);
	holdings_drop(OBJECTS, holding, mark);
	if (has_children)
		holdings_sweep(OBJECTS, mark, goes_with, &object);
	return result;
}

static void end_twin(const struct holding *holding)
{
	budget_exchange(holding->gpu, holdings_search(OBJECTS, has_same_owner, holding, NULL) ? 0 : holding->bytes, 0);
}

/* Memory of another process stays that process's charge. */
COLD void object_duplicated(const struct kernel_duplicate *request)
{
	struct kernel_object object = request->object;
	LOCK_FOR_SCOPE();
	struct holding *source = holdings_find(OBJECTS, OBJECT_KEY(request->source_client, request->source));
	if (!request->status && source && !source->class && source->end != close_channels) {
		const struct holding *device = device_of(object.client, object.parent);
		source->owner = source->owner ?: source->serial;
		source->end = end_twin;
		struct holding twin = *source;
		twin.parent = object.parent;
		twin.device = device ? device->device : object.parent;
		holdings_add(OBJECTS, OBJECT_KEY(object.client, object.handle), twin);
	}
}
