/* cuInit, CUDA_VISIBLE_DEVICES and what the driver says about a device. */
#include <ctype.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static int visible[MAX_CARDS], visible_count;
static _Atomic CUresult started = CUDA_ERROR_NOT_INITIALIZED;

/* An index, or a UUID that may be cut short: "1", "GPU-8f". */
static int find_card(const char *entry, size_t length)
{
	struct machine *all = machine();
	if (isdigit((unsigned char)*entry))
		return (unsigned)atoi(entry) < all->count ? atoi(entry) : -1;
	int found = -1;
	for (uint32_t i = 0; length > strlen("GPU-") && i < all->count; i++) {
		if (strncmp(all->cards[i].uuid, entry, length))
			continue;
		if (found >= 0)
			return -1;
		found = (int)i;
	}
	return found;
}

/* As in CUDA, the list ends before its first bad entry, and a repeated card spoils all of it. */
static CUresult choose_cards(const char *list)
{
	if (!list)
		for (; visible_count < (int)machine()->count; visible_count++)
			visible[visible_count] = visible_count;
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

static void start(void)
{
	started = machine() ? choose_cards(getenv("CUDA_VISIBLE_DEVICES")) : CUDA_ERROR_NO_DEVICE;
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

API CUresult cuDeviceGetUuid_v2(unsigned char uuid[16], CUdevice device)
{
	TRY(check_device(device));
	const char *text = machine()->cards[card_of(device)].uuid + strlen("GPU");
	for (int i = 0; i < 16; i++, text += 2) {
		text += *text == '-';
		sscanf(text, "%2hhx", &uuid[i]);
	}
	return CUDA_SUCCESS;
}
ALIAS(cuDeviceGetUuid, cuDeviceGetUuid_v2);

API CUresult cuDeviceGetPCIBusId(char *id, int size, CUdevice device)
{
	TRY(check_device(device));
	snprintf(id, (size_t)size, "0000:%02X:00.0", card_of(device) + 1);
	return CUDA_SUCCESS;
}

API CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
	TRY(check_device(device));
	*bytes = machine()->cards[card_of(device)].total;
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
		*value = card_of(device) + 1;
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
