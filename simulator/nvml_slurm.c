/* What Slurm's gpu/nvml plugin needs of NVML beyond nvml.c. It links to all of these, and calls some. */
#include <string.h>

#include "card.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlSystemGetDriverVersion(char *version, unsigned size);

API int nvmlSystemGetNVMLVersion(char *version, unsigned size)
{
	return nvmlSystemGetDriverVersion(version, size);
}

/* Every CPU is near every card. */
API int nvmlDeviceGetCpuAffinity(struct card *card UNUSED, unsigned words, unsigned long *cpus)
{
	memset(cpus, 0xff, words * sizeof *cpus);
	return SUCCESS;
}

#define REFUSES(name)                 \
	API int name(void)            \
	{                             \
		return NOT_SUPPORTED; \
	}

REFUSES(nvmlDeviceGetApplicationsClock)
REFUSES(nvmlDeviceGetAttributes_v2)
REFUSES(nvmlDeviceGetNvLinkState)
REFUSES(nvmlDeviceGetSupportedGraphicsClocks)
REFUSES(nvmlDeviceGetSupportedMemoryClocks)
REFUSES(nvmlDeviceResetApplicationsClocks)
REFUSES(nvmlDeviceSetApplicationsClocks)
