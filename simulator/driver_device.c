/* cuInit, CUDA_VISIBLE_DEVICES and what the driver says about a device. */
#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static int visible[MAX_CARDS], visible_count;
static uint64_t totals[MAX_CARDS]; /* as the kernel told them in cuInit */
static _Atomic CUresult started = CUDA_ERROR_NOT_INITIALIZED;

/* By NVIDIA's MIG user guide, a partitioned card stands for its first instance that the process may open. */
static int card_or_instance(int card)
{
	int instances[MAX_CARDS];
	return open_cards((uint32_t)card + 1, instances) ? instances[0] : card;
}

/* An index, or a UUID that may be cut short: "1", "GPU-8f", "MIG-3c". */
static int find_card(const char *entry, size_t length)
{
	int cards[2 * MAX_CARDS], found = -1;
	unsigned whole = open_cards(0, cards), count = whole;
	if (isdigit((unsigned char)*entry))
		return (unsigned)atoi(entry) < whole ? card_or_instance(cards[atoi(entry)]) : -1;
	for (unsigned i = 0; i < whole; i++)
		count += open_cards((uint32_t)cards[i] + 1, cards + count);
	for (unsigned i = 0; length > strlen("GPU-") && i < count; i++) {
		if (strncmp(machine()->cards[cards[i]].uuid, entry, length))
			continue;
		if (found >= 0)
			return -1;
		found = card_or_instance(cards[i]);
	}
	return found;
}

/* As in CUDA, the list ends before its first bad entry, and a repeated card spoils all of it. */
static CUresult choose_cards(const char *list)
{
	if (!list)
		visible_count = (int)open_cards(0, visible);
	for (int i = 0; i < visible_count; i++)
		visible[i] = card_or_instance(visible[i]);
	while (list) {
		list += strspn(list, " ");
		size_t length = strcspn(list, ",");
		int card = find_card(list, length);
		if (card < 0)
			break;
		for (int i = 0; i < visible_count; i++)
			if (visible[i] == card)
				return CUDA_ERROR_INVALID_DEVICE;
		visible[visible_count++] = card;
		list = list[length] ? list + length + 1 : NULL;
	}
	return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

/* CUDA cannot be used in the child of a process that had started it. */
static void stop_in_child(void)
{
	started = CUDA_ERROR_NOT_INITIALIZED;
}

/* For a GPU with unified memory, NVIDIA's libcuda reads /proc/meminfo and does not ask its kernel driver. */
void device_sizes(CUdevice device, size_t *free_bytes, size_t *total_bytes)
{
	const struct card *card = &machine()->cards[visible[device]];
	uint64_t sizes[] = {HEAP_FREE, HEAP_SIZE};
	if (card->is_unified)
		sizes[0] = (sizes[1] = card->total) - card_used(visible[device]);
	else
		ask_for_sizes(visible[device], sizes, 2);
	if (free_bytes)
		*free_bytes = sizes[0];
	if (total_bytes)
		*total_bytes = sizes[1];
}

static void start(void)
{
	CUresult result = machine() ? choose_cards(getenv("CUDA_VISIBLE_DEVICES")) : CUDA_ERROR_NO_DEVICE;
	for (int device = 0; result == CUDA_SUCCESS && device < visible_count; device++) {
		open_client(visible[device], true);
		device_sizes(device, NULL, &totals[device]);
	}
	started = result;
	pthread_atfork(NULL, NULL, stop_in_child);
}

API CUresult cuInit(unsigned flags UNUSED)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, start);
	return started;
}

CUresult check_started(void)
{
	return started == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult check_device(CUdevice device)
{
	TRY(check_started());
	return device >= 0 && device < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

int card_of(CUdevice device)
{
	return visible[device];
}

API CUresult cuDriverGetVersion(int *version)
{
	*version = DRIVER_VERSION;
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGetCount(int *count)
{
	TRY(check_started());
	*count = visible_count;
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	TRY(check_device(ordinal));
	*device = ordinal;
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGetName(char *name, int size, CUdevice device)
{
	TRY(check_device(device));
	snprintf(name, (size_t)size, "%s", machine()->cards[card_of(device)].name);
	return CUDA_SUCCESS;
}

static int whole_card_of(CUdevice device)
{
	uint32_t parent = machine()->cards[card_of(device)].parent;
	return parent ? (int)parent - 1 : card_of(device);
}

/* cuda.h: only the second revision gives a MIG instance's own UUID. */
API CUresult cuDeviceGetUuid_v2(unsigned char uuid[16], CUdevice device)
{
	TRY(check_device(device));
	card_uuid(card_of(device), uuid);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGetUuid(unsigned char uuid[16], CUdevice device)
{
	TRY(check_device(device));
	card_uuid(whole_card_of(device), uuid);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
	TRY(check_device(device));
	snprintf(id, (size_t)size, "0000:%02X:00.0", whole_card_of(device) + 1);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
	TRY(check_device(device));
	*bytes = totals[device];
	return CUDA_SUCCESS;
}

enum { PCI_BUS_ID = 33 };

/* By CUdevice_attribute, roughly an A100's. The others are 0. */
static const int attributes[] = {
	[1] = 1024, /* threads per block */
	[2] = 1024,	  [3] = 1024,  [4] = 64, /* block dimensions */
	[5] = 2147483647, [6] = 65535, [7] = 65535, /* grid dimensions */
	[8] = 49152, /* shared memory per block */
	[10] = 32, /* warp size */
	[12] = 65536, /* registers per block */
	[13] = 1410000, /* clock, kHz */
	[14] = 512, /* texture alignment */
	[16] = 108, /* multiprocessors */
	[36] = 1215000, /* memory clock, kHz */
	[37] = 5120, /* memory bus width */
	[38] = 41943040, /* L2 cache */
	[39] = 2048, /* threads per multiprocessor */
	[41] = 1, /* unified addressing */
	[75] = 8, /* compute capability, major */
	[81] = 167936, /* shared memory per multiprocessor */
	[82] = 65536, /* registers per multiprocessor */
	[83] = 1, /* managed memory */
	[97] = 166912, /* shared memory per block, opted in */
	[102] = 1, /* virtual memory management */
	[103] = 1, /* POSIX file descriptor handles */
	[106] = 32, /* blocks per multiprocessor */
	[115] = 1, /* memory pools */
};

API CUresult cuDeviceGetAttribute(int *value, unsigned attribute, CUdevice device)
{
	TRY(check_device(device));
	if (attribute == PCI_BUS_ID)
		*value = whole_card_of(device) + 1;
	else
		*value = attribute < sizeof attributes / sizeof *attributes ? attributes[attribute] : 0;
	return CUDA_SUCCESS;
}

API CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
	TRY(check_device(device));
	TRY(check_device(peer));
	*can = 0;
	return CUDA_SUCCESS;
}
