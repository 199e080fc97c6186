/* The simulated kernel driver: a tree of objects under each client, of which some hold a card's memory. An object of
 * an unknown class is made and holds nothing, and an unknown control succeeds, so that real traces can be replayed. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { BUCKETS = 1 << 14, SMALL_PAGE = 64 << 10, LARGEST_PAGE = 512 << 20 };

struct memory {
	int card, handles;
	uint64_t bytes;
};

struct object {
	struct object *next, *parent;
	uint32_t client, handle, class;
	unsigned children;
	int card; /* of a device: its card, or the MIG instance that it has entered */
	struct memory *memory;
	struct slice *slice;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct object *buckets[BUCKETS];
static unsigned channel_groups[MAX_CARDS];
int (*interference)(const char *call);

static struct object **link_to(uint32_t client, uint32_t handle)
{
	struct object **link = &buckets[(client * 4099 + handle) % BUCKETS];
	while (*link && ((*link)->client != client || (*link)->handle != handle))
		link = &(*link)->next;
	return link;
}

static struct object *device_of(struct object *object)
{
	while (object && object->class != DEVICE)
		object = object->parent;
	return object;
}

static void destroy(struct object *object)
{
	for (size_t i = 0; object->children && i < BUCKETS; i++) {
		for (struct object *other = buckets[i]; other;) {
			bool is_child = other->parent == object;
			if (is_child)
				destroy(other);
			other = is_child ? buckets[i] : other->next;
		}
	}
	*link_to(object->client, object->handle) = object->next;
	if (object->parent)
		object->parent->children--;
	if (object->memory && !--object->memory->handles) {
		card_give(object->memory->card, object->memory->bytes, LISTED);
		free(object->memory);
	}
	if (object->class == CHANNEL_GROUP && !--channel_groups[object->card])
		card_give(object->card, machine()->channel_bytes, UNLISTED);
	if (object->slice)
		object->slice->microseconds = 0;
	if (object->class == GPU_INSTANCE)
		device_of(object)->card = object->card;
	free(object);
}

/* `call` begins with the client, the parent and the handle, which the kernel chooses if it is 0. */
static struct object *create(uint32_t *call, uint32_t class)
{
	static uint32_t last_handle = 0xc1d00000;
	call[2] = call[2] ?: ++last_handle;
	uint32_t client = class == CLIENT ? call[2] : call[0];
	struct object *parent = *link_to(client, call[1]), **link = link_to(client, call[2]);
	if (*link || (class != CLIENT && !parent))
		return NULL;
	struct object *device = device_of(parent);
	*link = malloc(sizeof **link);
	**link = (struct object){NULL, parent, client, call[2], class, .card = device ? device->card : 0};
	if (parent)
		parent->children++;
	return *link;
}

/* Pages are of 2 MiB from that size on, or where the attributes ask; the second attributes may ask for 512 MiB. */
static uint32_t back(struct object *object, uint64_t *size, uint32_t attributes, uint32_t more_attributes)
{
	bool is_unified = machine()->cards[object->card].is_unified, is_huge = (attributes >> 23 & 3) == 3;
	if (object->class == SYSTEM_MEMORY && !is_unified)
		return 0;
	if (object->class != SYSTEM_MEMORY && is_unified)
		return NOT_SUPPORTED_HERE;
	uint64_t page = is_huge && (more_attributes >> 20 & 3) == 2 ? LARGEST_PAGE
			: is_huge || *size >= PAGE		    ? PAGE
								    : SMALL_PAGE;
	uint64_t bytes = (*size + page - 1) / page * page;
	if (bytes < *size || !card_take(object->card, bytes, LISTED))
		return NO_MEMORY;
	object->memory = malloc(sizeof *object->memory);
	*object->memory = (struct memory){object->card, 1, *size = bytes};
	return 0;
}

static bool is_in(const struct card *instance, int card, uint32_t gpu_instance)
{
	return instance->total && instance->parent == (uint32_t)card + 1 && instance->gpu_instance == gpu_instance;
}

static uint32_t subscribe(struct object *object, uint32_t id)
{
	bool is_outer = object->class == GPU_INSTANCE;
	const struct card *cards = machine()->cards;
	for (int i = 0; i < MAX_CARDS; i++) {
		if (is_outer ? is_in(&cards[i], object->card, id)
			     : is_in(&cards[i], object->parent->card, cards[object->card].gpu_instance) &&
				       cards[i].compute_instance == id) {
			device_of(object)->card = i;
			return 0;
		}
	}
	return INVALID_HANDLE;
}

static uint32_t settle(struct object *object, uint32_t status)
{
	if (status) {
		object->class = 0;
		destroy(object);
	}
	return status;
}

static uint32_t allocate(uint32_t *call)
{
	uint32_t class = call[3], status = 0;
	void *parameters = AT(void *, call, 16);
	struct object *object = call[0] || class == CLIENT ? create(call, class) : NULL;
	if (!object)
		return INVALID_HANDLE;
	if (class == DEVICE)
		object->card = AT(int, parameters, 0);
	else if (class == GPU_INSTANCE || class == COMPUTE_INSTANCE)
		status = subscribe(object, AT(uint32_t, parameters, 0));
	else if (class == machine()->video_class || class == SYSTEM_MEMORY)
		status = back(object, &AT(uint64_t, parameters, 64), AT(uint32_t, parameters, 24),
			      AT(uint32_t, parameters, 28));
	else if (class == CHANNEL_GROUP && !channel_groups[object->card])
		status = card_take(object->card, machine()->channel_bytes, UNLISTED) ? 0 : NO_MEMORY;
	channel_groups[object->card] += class == CHANNEL_GROUP && !status;
	return settle(object, status);
}

static uint32_t allocate_memory(uint32_t *call)
{
	struct object *object = create(call, call[3]);
	uint64_t size = AT(uint64_t, call, 32) + 1;
	return !object ? INVALID_HANDLE : settle(object, call[3] == SYSTEM_MEMORY ? back(object, &size, 0, 0) : 0);
}

static uint32_t release(uint32_t client, uint32_t handle)
{
	struct object *object = *link_to(client, handle);
	if (object)
		destroy(object);
	return object ? 0 : INVALID_HANDLE;
}

static uint32_t use_heap(uint32_t *call)
{
	enum { BY_SIZE = 2, GIVE_BACK = 3, TILED = 6, IN_RANGE = 14, VIRTUAL = 0x80000 };
	uint32_t function = call[2], names[] = {call[0], call[1], call[11]},
		 attributes = call[function == TILED ? 16 : 14];
	if (function != BY_SIZE && function != TILED && function != IN_RANGE)
		return function == GIVE_BACK ? release(call[0], call[11]) : NOT_SUPPORTED_HERE;
	uint64_t *size = &AT(uint64_t, call, function == IN_RANGE ? 80 : 88);
	if (function == TILED)
		*size = (uint64_t)call[14] * call[15];
	struct object *object = create(names, attributes >> 25 & 3 ? SYSTEM_MEMORY : machine()->video_class);
	call[11] = names[2];
	return !object ? INVALID_HANDLE : settle(object, call[13] & VIRTUAL ? 0 : back(object, size, attributes, 0));
}

static uint32_t duplicate(uint32_t *call)
{
	struct object *source = *link_to(call[3], call[4]), *copy = source ? create(call, source->class) : NULL;
	if (copy && (copy->memory = source->memory))
		copy->memory->handles++;
	return copy ? 0 : INVALID_HANDLE;
}

static uint32_t tell_sizes(int index, uint32_t count, uint32_t *pairs)
{
	const struct card *card = &machine()->cards[index];
	for (; count--; pairs += 2) {
		uint64_t used = pairs[0] == HEAP_FREE ? card_used_with_instances(index) : 0;
		uint64_t reserved = pairs[0] == TOTAL_RAM && !card->parent ? machine()->reserved_bytes : 0;
		bool is_size = pairs[0] == TOTAL_RAM || pairs[0] == HEAP_SIZE || pairs[0] == HEAP_FREE;
		pairs[1] = is_size && !card->is_unified && used < card->total
				   ? (uint32_t)((card->total + reserved - used) >> 10)
				   : 0;
	}
	return 0;
}

/* What the real kernel makes of a slice of 0 is unknown, so that ends the program. */
static uint32_t set_slice(struct object *group, const uint64_t *microseconds, uint32_t size)
{
	if (group->class != CHANNEL_GROUP || machine()->slicing == SLICES_REFUSED)
		return NOT_SUPPORTED_HERE;
	if (size != sizeof *microseconds || (machine()->slicing == SLICES_ONLY_USUAL && *microseconds != USUAL_SLICE))
		return INVALID_ARGUMENT;
	if (!*microseconds)
		abort();
	group->slice = card_keep_slice(group->slice, group->card, (uint32_t)*microseconds);
	return 0;
}

static uint32_t control(uint32_t *call)
{
	struct object *object = *link_to(call[0], call[1]), *device = device_of(object);
	uint32_t *answer = AT(uint32_t *, call, 16);
	if (!device)
		return object ? 0 : INVALID_HANDLE;
	const struct card *cards = machine()->cards, *card = &cards[device->card];
	int whole = card->parent ? (int)card->parent - 1 : device->card;
	switch (call[2]) {
	case SET_TIME_SLICE:
		return set_slice(object, (uint64_t *)answer, call[6]);
	case GET_SIZES:
		return tell_sizes(device->card, answer[0], answer + 1);
	case 0x20801301: /* its first revision */
		return card->mig ? NO_PERMISSION : tell_sizes(device->card, answer[0], AT(uint32_t *, answer, 8));
	case 0x20800142: /* the card's id, which is made of its PCI address */
		answer[0] = (uint32_t)(whole + 1) << 8;
		break;
	case 0x2080014a: /* its UUID */
		answer[2] = 16;
		card_uuid(whole, (unsigned char *)(answer + 3));
		break;
	case 0xc6380101: /* a compute instance's UUID */
		card_uuid(device->card, (unsigned char *)answer);
		strcpy((char *)answer + 16, card->uuid);
		break;
	case 0xc6370104: /* those of a GPU instance's compute instances */
		answer[0] = 0;
		for (int i = 0; i < MAX_CARDS; i++)
			if (is_in(&cards[i], whole, card->gpu_instance))
				strcpy((char *)answer + 36 + 41 * answer[0]++, cards[i].uuid);
	}
	return 0;
}

/* The real one lists every card. Here the files that a cgroup denies are not in /dev, so it leaves those out. */
static void list_cards(char *records)
{
	int cards[MAX_CARDS];
	for (unsigned i = open_cards(0, cards); i--; records += 72) {
		AT(uint8_t, records, 0) = true;
		AT(uint32_t, records, 16) = (uint32_t)(cards[i] + 1) << 8;
		AT(uint32_t, records, 56) = 1000 + (uint32_t)cards[i];
	}
}

int kernel_serve(unsigned long request, void *argument)
{
	uint32_t *call = argument, number = (uint32_t)request, escape = number & 0xff;
	int error = interference && (escape == ALLOC || escape == FREE)
			    ? interference(escape == FREE ? "kernel frees" : "kernel allocates")
			    : 0;
	if (error)
		return errno = error, -1;
	pthread_mutex_lock(&mutex);
	if (number == REQUEST(ALLOC, machine()->alloc_size))
		AT(uint32_t, call, machine()->status_offset) = allocate(call);
	else if (number == REQUEST(ALLOC_MEMORY, 56))
		call[10] = allocate_memory(call);
	else if (number == REQUEST(FREE, 16))
		call[3] = release(call[0], call[2]);
	else if (number == REQUEST(CONTROL, 32))
		call[7] = control(call);
	else if (number == REQUEST(DUPLICATE, 28))
		call[6] = duplicate(call);
	else if (number == REQUEST(HEAP, 184))
		call[5] = use_heap(call);
	else if (escape == CARD_INFO)
		list_cards(argument);
	else
		error = EINVAL;
	pthread_mutex_unlock(&mutex);
	return error ? (errno = error, -1) : 0;
}
