/* The requests that the simulated libraries make, in the form that NVIDIA's do. */
#include <pthread.h>
#include <sys/ioctl.h>

#include "kernel.h"

enum { DEVICE_HANDLE = 0x5c000002, SUBDEVICE_HANDLE, GPU_INSTANCE_HANDLE, COMPUTE_INSTANCE_HANDLE, FIRST_FREE_HANDLE };
enum { SPARE_HANDLES = 1024 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER, opening = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint32_t clients[MAX_CARDS];
/* A handle is used again as soon as it is free. */
static uint32_t spare[SPARE_HANDLES], spare_count, next_handle = FIRST_FREE_HANDLE;

/* Without the device, as under WSL, nothing goes through ioctl. */
static int send(unsigned long request, void *argument)
{
	return machine()->has_device ? ioctl(simgpu_descriptor(), request, argument) : kernel_serve(request, argument);
}

static uint32_t make(uint32_t client, uint32_t parent, uint32_t handle, uint32_t class, void *parameters)
{
	_Alignas(8) uint32_t call[16] = {client, parent, handle, class};
	__builtin_memcpy(call + 4, &parameters, sizeof parameters);
	bool failed = send(REQUEST(ALLOC, machine()->alloc_size), call) || call[machine()->status_offset / 4];
	return failed ? 0 : call[2];
}

void open_client(int index, bool computes)
{
	const struct card *card = &machine()->cards[index];
	pthread_mutex_lock(&opening);
	if (!clients[index]) {
		uint32_t client = make(0, 0, 0, CLIENT, NULL), id = card->parent ? card->parent - 1 : (uint32_t)index;
		make(client, client, DEVICE_HANDLE, DEVICE, (uint32_t[14]){id});
		make(client, DEVICE_HANDLE, SUBDEVICE_HANDLE, SUBDEVICE, &(uint32_t){0});
		if (card->parent)
			make(client, SUBDEVICE_HANDLE, GPU_INSTANCE_HANDLE, GPU_INSTANCE,
			     &(uint32_t){card->gpu_instance});
		if (card->parent && computes)
			make(client, GPU_INSTANCE_HANDLE, COMPUTE_INSTANCE_HANDLE, COMPUTE_INSTANCE,
			     &(uint32_t){card->compute_instance});
		clients[index] = client;
	}
	pthread_mutex_unlock(&opening);
}

static void put_aside(uint32_t handle)
{
	pthread_mutex_lock(&mutex);
	if (spare_count < SPARE_HANDLES)
		spare[spare_count++] = handle;
	pthread_mutex_unlock(&mutex);
}

static uint32_t make_on_device(int card, uint32_t class, void *parameters)
{
	pthread_mutex_lock(&mutex);
	uint32_t handle = spare_count ? spare[--spare_count] : next_handle++;
	pthread_mutex_unlock(&mutex);
	uint32_t made = make(clients[card], DEVICE_HANDLE, handle, class, parameters);
	if (!made)
		put_aside(handle);
	return made;
}

uint32_t ask_for_memory(int card, uint64_t bytes)
{
	bool is_unified = machine()->cards[card].is_unified;
	uint64_t parameters[16] = {clients[card], 0x1c101, [3] = is_unified ? 0x1a000000 : 0x18000000, [8] = bytes,
				   PAGE};
	return make_on_device(card, is_unified ? SYSTEM_MEMORY : machine()->video_class, parameters);
}

uint32_t ask_for_channels(int card)
{
	return make_on_device(card, CHANNEL_GROUP, (uint32_t[5]){0});
}

/* An MPS client is taken to leave the slice to its server. No such client was traced. */
void ask_for_slice(int card, uint32_t channels)
{
	if (machine()->slicing == SLICES_OF_SERVER)
		return;
	struct {
		uint32_t client, handle, command, flags;
		uint64_t *microseconds;
		uint32_t size, status;
	} call = {clients[card], channels, SET_TIME_SLICE, 0, &(uint64_t){USUAL_SLICE}, sizeof(uint64_t), 0};
	send(REQUEST(CONTROL, sizeof call), &call);
}

void free_handle(int card, uint32_t handle)
{
	uint32_t call[4] = {clients[card], DEVICE_HANDLE, handle};
	if (handle && !send(REQUEST(FREE, sizeof call), call))
		put_aside(handle);
}

void ask_for_sizes(int card, uint64_t *sizes, unsigned count)
{
	uint32_t list[257] = {count};
	for (unsigned i = 0; i < count; i++)
		list[1 + 2 * i] = (uint32_t)sizes[i];
	struct {
		uint32_t client, handle, command, flags, *list, size, status;
	} call = {clients[card], SUBDEVICE_HANDLE, GET_SIZES, 0, list, sizeof list, 0};
	send(REQUEST(CONTROL, sizeof call), &call);
	for (unsigned i = 0; i < count; i++)
		sizes[i] = (uint64_t)list[2 + 2 * i] << 10;
}
