/* What the library itself asks of NVML. No lock may be held. */
#ifndef GUARD_NVML_H
#define GUARD_NVML_H

#include <stdbool.h>
#include <stdint.h>

#include "nvml_api.h"
#include "plan.h"

struct process_list {
	unsigned count;
	nvmlProcessInfo_t *processes;
};

/* Loads and starts NVML. NULL where it is absent, fails, or does not know this CUDA device. */
nvmlDevice_t nvml_card(const unsigned char uuid[UUID_SIZE]);
/* The card's CUDA processes. Close the list if this succeeds. */
bool process_list_open(struct process_list *list, nvmlDevice_t card);
void process_list_close(struct process_list *list);
/* False where the process is not listed, or its use is not available. */
bool process_list_find(const struct process_list *list, uint32_t pid, uint64_t *bytes);

#endif
