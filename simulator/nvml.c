/* The simulated libnvidia-ml.so.1. Like the real one it sees every card that it may open, whatever
 * CUDA_VISIBLE_DEVICES says. What it answers for MIG follows the comments of nvml.h 13.5. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "kernel.h"

typedef enum {
	NVML_SUCCESS = 0,
	NVML_ERROR_UNINITIALIZED = 1,
	NVML_ERROR_INVALID_ARGUMENT = 2,
	NVML_ERROR_NOT_SUPPORTED = 3,
	NVML_ERROR_NO_PERMISSION = 4,
	NVML_ERROR_NOT_FOUND = 6,
	NVML_ERROR_INSUFFICIENT_SIZE = 7,
	NVML_ERROR_DRIVER_NOT_LOADED = 9,
	NVML_ERROR_GPU_IS_LOST = 15,
	NVML_ERROR_ARGUMENT_VERSION_MISMATCH = 25,
} nvmlReturn_t;

#define TRY(call)                              \
	do {                                   \
		nvmlReturn_t result_ = (call); \
		if (result_ != NVML_SUCCESS)   \
			return result_;        \
	} while (0)

enum { MOST_INSTANCES = 7 };
enum { HOST_PID_OFFSET = 1 << 22 }; /* past any real process id */

static _Atomic int users;

static void hang_while_told(const struct card *card)
{
	while (card->nvml_faults & FAULT_HANG)
		usleep(10000);
}

static nvmlReturn_t enter(void)
{
	if (!users)
		return NVML_ERROR_UNINITIALIZED;
	machine()->nvml_calls++;
	return NVML_SUCCESS;
}

static nvmlReturn_t enter_card(const struct card *card)
{
	TRY(enter());
	if (card < machine()->cards || card >= machine()->cards + MAX_CARDS || !card->total)
		return NVML_ERROR_INVALID_ARGUMENT;
	hang_while_told(card);
	return card->nvml_faults & FAULT_LOST ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

static int index_of(const struct card *card)
{
	return (int)(card - machine()->cards);
}

/* A partitioned card's own handle gives the sum of its instances, and only to a privileged caller. */
static nvmlReturn_t enter_figures(const struct card *card)
{
	TRY(enter_card(card));
	return card->mig && geteuid() ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

static bool is_part_of(int index, const struct card *card)
{
	return index == index_of(card) || machine()->cards[index].parent == (uint32_t)index_of(card) + 1;
}

static nvmlReturn_t copy_text(char *to, unsigned size, const char *text)
{
	return (unsigned)snprintf(to, size, "%s", text) < size ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

API nvmlReturn_t nvmlInitWithFlags(unsigned flags UNUSED)
{
	if (!machine())
		return NVML_ERROR_DRIVER_NOT_LOADED;
	for (uint32_t i = 0; i < machine()->count; i++) {
		hang_while_told(&machine()->cards[i]);
		if (machine()->cards[i].nvml_faults & FAULT_INIT)
			return NVML_ERROR_DRIVER_NOT_LOADED;
	}
	users++;
	return enter();
}

API nvmlReturn_t nvmlInit_v2(void)
{
	return nvmlInitWithFlags(0);
}

API nvmlReturn_t nvmlInit(void)
{
	return nvmlInitWithFlags(0);
}

API nvmlReturn_t nvmlShutdown(void)
{
	TRY(enter());
	users--;
	return NVML_SUCCESS;
}

API const char *nvmlErrorString(nvmlReturn_t code)
{
	return code == NVML_SUCCESS ? "Success" : "Simulated NVML error";
}

API nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size)
{
	TRY(enter());
	return copy_text(version, size, "595.45.04");
}

API nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version)
{
	*version = 13020;
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count)
{
	TRY(enter());
	*count = open_cards(0, (int[MAX_CARDS]){0});
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card)
{
	TRY(enter());
	int cards[MAX_CARDS];
	if (index >= open_cards(0, cards))
		return NVML_ERROR_INVALID_ARGUMENT;
	return enter_card(*card = &machine()->cards[cards[index]]);
}

API nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(struct card *card, unsigned *count)
{
	TRY(enter_card(card));
	*count = card->mig ? MOST_INSTANCES : 0;
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(struct card *card, unsigned index, struct card **instance)
{
	TRY(enter_card(card));
	int instances[MAX_CARDS];
	if (index >= open_cards((uint32_t)index_of(card) + 1, instances))
		return NVML_ERROR_NOT_FOUND;
	*instance = &machine()->cards[instances[index]];
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetGpuInstanceId(struct card *card, unsigned *id)
{
	TRY(enter_card(card));
	*id = card->gpu_instance;
	return card->parent ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

API nvmlReturn_t nvmlDeviceGetComputeInstanceId(struct card *card, unsigned *id)
{
	TRY(enter_card(card));
	*id = card->compute_instance;
	return card->parent ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

API nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, struct card **card)
{
	TRY(enter());
	int cards[MAX_CARDS];
	for (uint32_t parent = 0; parent <= machine()->count; parent++)
		for (unsigned i = open_cards(parent, cards); i--;)
			if (!strcmp(machine()->cards[cards[i]].uuid, uuid))
				return enter_card(*card = &machine()->cards[cards[i]]);
	return NVML_ERROR_NOT_FOUND;
}

API nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct card **card)
{
	unsigned bus;
	TRY(enter());
	if (sscanf(id, "%*x:%x:", &bus) != 1 || bus - 1 >= machine()->count)
		return NVML_ERROR_INVALID_ARGUMENT;
	return nvmlDeviceGetHandleByUUID(machine()->cards[bus - 1].uuid, card);
}

API nvmlReturn_t nvmlDeviceGetIndex(struct card *card, unsigned *index)
{
	TRY(enter_card(card));
	int cards[MAX_CARDS];
	for (*index = open_cards(card->parent, cards); (*index)--;)
		if (cards[*index] == index_of(card))
			return NVML_SUCCESS;
	return NVML_ERROR_NO_PERMISSION;
}

API nvmlReturn_t nvmlDeviceGetMinorNumber(struct card *card, unsigned *minor)
{
	TRY(enter_card(card));
	if (card->parent || card->nvml_faults & FAULT_NO_MINOR)
		return NVML_ERROR_NOT_SUPPORTED;
	*minor = (unsigned)index_of(card);
	return NVML_SUCCESS;
}

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

API nvmlReturn_t nvmlDeviceGetPciInfo_v3(struct card *card, struct pci_info *info)
{
	TRY(enter_card(card));
	*info = (struct pci_info){.bus = card->parent ? card->parent : (unsigned)index_of(card) + 1};
	snprintf(info->legacy_id, sizeof info->legacy_id, "0000:%02X:00.0", info->bus & 0xff);
	snprintf(info->id, sizeof info->id, "00000000:%02X:00.0", info->bus & 0xff);
	return NVML_SUCCESS;
}

/* The driver's attributes give the same. */
API nvmlReturn_t nvmlDeviceGetCudaComputeCapability(struct card *card, int *major, int *minor)
{
	TRY(enter_card(card));
	*major = 8;
	*minor = 0;
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetUUID(struct card *card, char *uuid, unsigned size)
{
	TRY(enter_card(card));
	return card->nvml_faults & FAULT_NO_UUID ? NVML_ERROR_NOT_SUPPORTED : copy_text(uuid, size, card->uuid);
}

API nvmlReturn_t nvmlDeviceGetName(struct card *card, char *name, unsigned size)
{
	TRY(enter_card(card));
	return copy_text(name, size, card->name);
}

API nvmlReturn_t nvmlDeviceGetMigMode(struct card *card, unsigned *current, unsigned *pending)
{
	TRY(enter_card(card));
	*current = *pending = card->mig;
	return NVML_SUCCESS;
}

struct memory {
	uint64_t total, free, used;
};

struct memory_v2 {
	unsigned version;
	uint64_t total, reserved, free, used;
};

static nvmlReturn_t read_memory(struct card *card, const void *wanted, struct memory_v2 *memory)
{
	TRY(enter_figures(card));
	if (!wanted)
		return NVML_ERROR_INVALID_ARGUMENT;
	if (card->nvml_faults & FAULT_NO_MEMORY || card->is_unified)
		return NVML_ERROR_NOT_SUPPORTED;
	uint64_t sizes[] = {HEAP_FREE, TOTAL_RAM, HEAP_SIZE};
	open_client(index_of(card), false);
	ask_for_sizes(index_of(card), sizes, 3);
	*memory = (struct memory_v2){sizeof *memory | 2 << 24, sizes[1], sizes[1] - sizes[2], sizes[0],
				     sizes[2] - sizes[0]};
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory)
{
	struct memory_v2 all;
	TRY(read_memory(card, memory, &all));
	*memory = (struct memory){all.total, all.free, all.used + all.reserved};
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory_v2 *memory)
{
	struct memory_v2 all;
	TRY(read_memory(card, memory, &all));
	if (memory->version != all.version)
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	*memory = all;
	return NVML_SUCCESS;
}

/* The unversioned calls fill only the first 16 bytes of this, and pack the records closer. */
struct process {
	unsigned pid;
	uint64_t used;
	unsigned gpu_instance, compute_instance;
};

struct listing {
	char *records;
	size_t size;
	unsigned room, count;
};

static void list_on(int index, int kind, struct listing *listing)
{
	const struct card *card = &machine()->cards[index];
	for (uint32_t i = 0; i < machine()->clients_seen; i++) {
		struct client *client = &machine()->clients[i];
		struct process process = {client->pid, client->used[index] - client->unlisted[index],
					  card->parent ? card->gpu_instance : ~0u,
					  card->parent ? card->compute_instance : ~0u};
		if (!process.pid || !(client->listed[index] & kind))
			continue;
		if (card->nvml_faults & FAULT_USE_UNKNOWN)
			process.used = UINT64_MAX;
		if (card->nvml_faults & FAULT_HOST_PIDS && !client->pretended)
			process.pid += HOST_PID_OFFSET;
		if (listing->count < listing->room && listing->records)
			memcpy(listing->records + listing->count * listing->size, &process, listing->size);
		listing->count++;
	}
}

static nvmlReturn_t list_processes(struct card *card, unsigned *count, char *records, int kind, size_t size)
{
	TRY(enter_figures(card));
	machine_reap();
	struct listing listing = {records, size, .room = *count};
	for (int i = 0; i < MAX_CARDS; i++)
		if (is_part_of(i, card))
			list_on(i, kind, &listing);
	*count = listing.count;
	return listing.count <= listing.room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

#define LISTS(name, kind, size)                                                   \
	API nvmlReturn_t name(struct card *card, unsigned *count, char *records)  \
	{                                                                         \
		return list_processes(card, count, records, kind, size);          \
	}
#define LISTS_IN_EVERY_VERSION(name, kind)              \
	LISTS(name, kind, 16)                           \
	LISTS(name##_v2, kind, sizeof(struct process))  \
	LISTS(name##_v3, kind, sizeof(struct process))

LISTS_IN_EVERY_VERSION(nvmlDeviceGetComputeRunningProcesses, LISTED_COMPUTE)
LISTS_IN_EVERY_VERSION(nvmlDeviceGetGraphicsRunningProcesses, LISTED_GRAPHICS)
LISTS_IN_EVERY_VERSION(nvmlDeviceGetMPSComputeRunningProcesses, LISTED_MPS)

struct utilization {
	unsigned pid;
	uint64_t microseconds;
	unsigned sm, memory, encoder, decoder;
};

/* It lists only the processes that were busy. A figure here is a test's, and always new. */
API nvmlReturn_t nvmlDeviceGetProcessUtilization(struct card *card, struct utilization *samples, unsigned *count,
						 uint64_t since)
{
	TRY(enter_card(card));
	machine()->time_queries++;
	if (card->mig || card->parent || !machine()->tells_time)
		return NVML_ERROR_NOT_SUPPORTED;
	machine_reap();
	unsigned room = samples ? *count : 0;
	*count = 0;
	for (uint32_t i = 0; i < machine()->clients_seen; i++) {
		const struct client *client = &machine()->clients[i];
		struct utilization sample = {client->pid, since + 1, .sm = client->busy[index_of(card)]};
		if (sample.pid && sample.sm && (*count)++ < room)
			samples[*count - 1] = sample;
	}
	return !*count ? NVML_ERROR_NOT_FOUND : *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

#define REFUSES(name)                            \
	API nvmlReturn_t name(void)              \
	{                                        \
		return NVML_ERROR_NOT_SUPPORTED; \
	}

REFUSES(nvmlDeviceGetGpuFabricInfoV)
REFUSES(nvmlDeviceGetNvLinkRemoteDeviceType)
REFUSES(nvmlDeviceGetNvLinkRemotePciInfo_v2)
