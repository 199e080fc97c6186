/* Linked with NVML. It prints the first card's total, used and free bytes, by each revision of the call. */
#include <stdio.h>

#include "nvml_api.h"

nvmlReturn_t nvmlInit_v2(void);
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *card);
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t card, nvmlMemory_t *memory);
nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t card, nvmlMemory_v2_t *memory);

int main(void)
{
	nvmlDevice_t card;
	nvmlMemory_t first;
	nvmlMemory_v2_t second = {.version = nvmlMemory_v2};
	if (nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &card) || nvmlDeviceGetMemoryInfo(card, &first) ||
	    nvmlDeviceGetMemoryInfo_v2(card, &second))
		return 1;
	printf("%llu %llu %llu %llu %llu %llu\n", first.total, first.used, first.free, second.total, second.used,
	       second.free);
	return 0;
}
