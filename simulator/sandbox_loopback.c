/*
 * Preloaded into a sandbox's daemons and srun, and never into a real cluster. Slurm listens either on every
 * address or on that of the host's name, so to keep it on loopback the host has to be called localhost.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int gethostname(char *name, size_t size)
{
	return snprintf(name, size, "localhost") < (int)size ? 0 : -1;
}

/* srun passes its environment on to the job, which should get the LD_PRELOAD that its user had. */
__attribute__((constructor)) static void leave_no_trace(void)
{
	const char *preload = getenv("LD_PRELOAD"), *ours;

	if (strcmp(program_invocation_short_name, "srun") != 0)
		return;
	while (preload && (ours = strstr(preload, "/sandbox_loopback.so")))
		preload = strchr(ours, ':') ? strchr(ours, ':') + 1 : NULL;
	if (preload)
		setenv("LD_PRELOAD", preload, 1);
	else
		unsetenv("LD_PRELOAD");
}
