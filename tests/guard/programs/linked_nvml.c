/* Linked with NVML. It prints the first card's total, used and free bytes, by each revision of the call. */
#include <stdio.h>

typedef struct {
	unsigned long long total, free, used;
} nvmlMemory_t;

typedef struct {
	unsigned version;
	unsigned long long total, reserved, free, used;
} nvmlMemory_v2_t;

int nvmlInit_v2(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card);
int nvmlDeviceGetMemoryInfo(void *card, nvmlMemory_t *memory);
int nvmlDeviceGetMemoryInfo_v2(void *card, nvmlMemory_v2_t *memory);

int main(void)
{
	void *card;
	nvmlMemory_t first;
	nvmlMemory_v2_t second = {.version = sizeof second | 2 << 24};
	if (nvmlInit_v2() || nvmlDeviceGetHandleByIndex_v2(0, &card) || nvmlDeviceGetMemoryInfo(card, &first) ||
	    nvmlDeviceGetMemoryInfo_v2(card, &second))
		return 1;
	printf("%llu %llu %llu %llu %llu %llu\n", first.total, first.used, first.free, second.total, second.used,
	       second.free);
	return 0;
}
