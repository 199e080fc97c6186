/* The simulated libnvidia-ml.so.1. Like the real one it sees every card, whatever CUDA_VISIBLE_DEVICES says. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "card.h"

typedef enum {
	NVML_SUCCESS = 0,
	NVML_ERROR_UNINITIALIZED = 1,
	NVML_ERROR_INVALID_ARGUMENT = 2,
	NVML_ERROR_NOT_SUPPORTED = 3,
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
	if (card < machine()->cards || card >= machine()->cards + machine()->count)
		return NVML_ERROR_INVALID_ARGUMENT;
	hang_while_told(card);
	return card->nvml_faults & FAULT_LOST ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
}

static int index_of(const struct card *card)
{
	return (int)(card - machine()->cards);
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
	*count = machine()->count;
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card)
{
	TRY(enter());
	if (index >= machine()->count)
		return NVML_ERROR_INVALID_ARGUMENT;
	*card = &machine()->cards[index];
	return enter_card(*card);
}

API nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, struct card **card)
{
	TRY(enter());
	for (unsigned i = 0; i < machine()->count; i++)
		if (!strcmp(machine()->cards[i].uuid, uuid))
			return nvmlDeviceGetHandleByIndex_v2(i, card);
	return NVML_ERROR_NOT_FOUND;
}

API nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct card **card)
{
	unsigned bus;
	if (sscanf(id, "%*x:%x:", &bus) != 1)
		return NVML_ERROR_INVALID_ARGUMENT;
	return nvmlDeviceGetHandleByIndex_v2(bus - 1, card);
}

API nvmlReturn_t nvmlDeviceGetIndex(struct card *card, unsigned *index)
{
	TRY(enter_card(card));
	*index = (unsigned)index_of(card);
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetMinorNumber(struct card *card, unsigned *minor)
{
	return nvmlDeviceGetIndex(card, minor);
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
	return copy_text(uuid, size, card->uuid);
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

API nvmlReturn_t nvmlDeviceGetMemoryInfo(struct card *card, struct memory *memory)
{
	TRY(enter_card(card));
	if (!memory)
		return NVML_ERROR_INVALID_ARGUMENT;
	uint64_t used = card_used(index_of(card)), reserved = machine()->reserved_bytes;
	*memory = (struct memory){card->total + reserved, used < card->total ? card->total - used : 0, used + reserved};
	return NVML_SUCCESS;
}

API nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(struct card *card, struct memory_v2 *memory)
{
	struct memory plain;
	TRY(nvmlDeviceGetMemoryInfo(card, &plain));
	if (!memory)
		return NVML_ERROR_INVALID_ARGUMENT;
	if (memory->version != (sizeof *memory | 2 << 24))
		return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	uint64_t reserved = machine()->reserved_bytes;
	*memory = (struct memory_v2){memory->version, plain.total, reserved, plain.free, plain.used - reserved};
	return NVML_SUCCESS;
}

/* The unversioned calls fill only the first 16 bytes of this, and pack the records closer. */
struct process {
	unsigned pid;
	uint64_t used;
	unsigned gpu_instance, compute_instance;
};

static nvmlReturn_t list_processes(struct card *card, unsigned *count, char *records, int kind, size_t size)
{
	TRY(enter_card(card));
	machine_reap();
	unsigned room = *count;
	*count = 0;
	for (uint32_t i = 0; i < machine()->clients_seen; i++) {
		struct client *client = &machine()->clients[i];
		struct process process = {client->pid, client->used[index_of(card)], ~0u, ~0u};
		if (!process.pid || !(client->listed[index_of(card)] & kind))
			continue;
		if (card->nvml_faults & FAULT_USE_UNKNOWN)
			process.used = UINT64_MAX;
		if (card->nvml_faults & FAULT_HOST_PIDS && !client->pretended)
			process.pid += HOST_PID_OFFSET;
		if (*count < room && records)
			memcpy(records + *count * size, &process, size);
		++*count;
	}
	return *count <= room ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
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

#define REFUSES(name)                            \
	API nvmlReturn_t name(void)              \
	{                                        \
		return NVML_ERROR_NOT_SUPPORTED; \
	}

REFUSES(nvmlDeviceGetGpuFabricInfoV)
REFUSES(nvmlDeviceGetMaxMigDeviceCount)
REFUSES(nvmlDeviceGetNvLinkRemoteDeviceType)
REFUSES(nvmlDeviceGetNvLinkRemotePciInfo_v2)
