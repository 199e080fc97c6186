#include "nvml.h"

#include <stdio.h>
#include <sys/mman.h>

#include "driver.h"

/* Some releases of driver 535 write records of 32 bytes, so there is room for those. */
enum { MOST_PROCESSES = 4096, LIST_BYTES = MOST_PROCESSES * 32 };

static nvmlDevice_t card_named(const char *prefix, const unsigned char uuid[UUID_SIZE])
{
	char name[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
	int length = snprintf(name, sizeof name, "%s", prefix);
	for (int i = 0; i < UUID_SIZE; i++) {
		const char *hyphen = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "";
		length += snprintf(name + length, sizeof name - (size_t)length, "%s%02x", hyphen, uuid[i]);
	}
	nvmlDevice_t card;
	return NVML(nvmlDeviceGetHandleByUUID, name, &card) == NVML_SUCCESS ? card : NULL;
}

/* NVML counts its users, and this one never leaves, so the program's own nvmlShutdown keeps the handle valid. */
nvmlDevice_t nvml_card(const unsigned char uuid[UUID_SIZE])
{
	if (!driver_load_nvml() || NVML(nvmlInit_v2) != NVML_SUCCESS)
		return NULL;
	nvmlDevice_t card = card_named("GPU", uuid);
	return card ? card : card_named("MIG", uuid);
}

static nvmlReturn_t list_processes(struct process_list *list, nvmlDevice_t card)
{
	list->count = MOST_PROCESSES;
	nvmlReturn_t result = NVML(nvmlDeviceGetComputeRunningProcesses_v3, card, &list->count, list->processes);
	if (result == NVML_ERROR_FUNCTION_NOT_FOUND)
		result = NVML(nvmlDeviceGetComputeRunningProcesses_v2, card, &list->count, list->processes);
	return result;
}

bool process_list_open(struct process_list *list, nvmlDevice_t card)
{
	if (!card)
		return false;
	list->processes = mmap(NULL, LIST_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (list->processes == MAP_FAILED)
		return false;
	if (list_processes(list, card) == NVML_SUCCESS && list->count <= MOST_PROCESSES)
		return true;
	process_list_close(list);
	return false;
}

void process_list_close(struct process_list *list)
{
	munmap(list->processes, LIST_BYTES);
}

bool process_list_find(const struct process_list *list, uint32_t pid, uint64_t *bytes)
{
	for (const nvmlProcessInfo_t *process = list->processes; process < list->processes + list->count; process++) {
		if (process->pid == pid) {
			*bytes = process->usedGpuMemory;
			return *bytes != UINT64_MAX;
		}
	}
	return false;
}
