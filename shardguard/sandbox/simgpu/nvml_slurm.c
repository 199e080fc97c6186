/* What Slurm's gpu/nvml plugin needs of NVML beyond nvml.c. It links to all of these, and calls some. */
#include <stdio.h>
#include <string.h>

#include "card.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlDeviceGetIndex(struct card *card, unsigned *index);
int nvmlSystemGetDriverVersion(char *version, unsigned size);

API int nvmlSystemGetNVMLVersion(char *version, unsigned size)
{
	return nvmlSystemGetDriverVersion(version, size);
}

struct pci_info {
	char legacy_id[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char id[32];
};

API int nvmlDeviceGetPciInfo_v3(struct card *card, struct pci_info *info)
{
	unsigned index;
	int error = nvmlDeviceGetIndex(card, &index);
	if (error)
		return error;
	*info = (struct pci_info){.bus = index + 1};
	snprintf(info->legacy_id, sizeof info->legacy_id, "0000:%02X:00.0", info->bus & 0xff);
	snprintf(info->id, sizeof info->id, "00000000:%02X:00.0", info->bus & 0xff);
	return SUCCESS;
}

/* Every CPU is near every card. */
API int nvmlDeviceGetCpuAffinity(struct card *card UNUSED, unsigned words, unsigned long *cpus)
{
	memset(cpus, 0xff, words * sizeof *cpus);
	return SUCCESS;
}

/* The cards compute nothing, so there are no samples. */
API int nvmlDeviceGetProcessUtilization(struct card *card UNUSED, void *samples UNUSED, unsigned *count,
					unsigned long long since UNUSED)
{
	*count = 0;
	return SUCCESS;
}

#define REFUSES(name)                 \
	API int name(void)            \
	{                             \
		return NOT_SUPPORTED; \
	}

REFUSES(nvmlDeviceGetApplicationsClock)
REFUSES(nvmlDeviceGetAttributes_v2)
REFUSES(nvmlDeviceGetComputeInstanceId)
REFUSES(nvmlDeviceGetGpuInstanceId)
REFUSES(nvmlDeviceGetMigDeviceHandleByIndex)
REFUSES(nvmlDeviceGetNvLinkState)
REFUSES(nvmlDeviceGetSupportedGraphicsClocks)
REFUSES(nvmlDeviceGetSupportedMemoryClocks)
REFUSES(nvmlDeviceResetApplicationsClocks)
REFUSES(nvmlDeviceSetApplicationsClocks)
