/* srun, sbatch and salloc: keep what belongs to one job out of the next. No interpreter runs here. */
#include <stdlib.h>

#include "option.h"
#include "plugin.h"

/* Slurm's other carrier, which slurmstepd takes for an option. salloc leaves it in its shell. */
#define REMOTE_CARRIER_VARIABLE "_SLURM_SPANK_OPTION_shardguard_shardguard"

static bool twin_in_carrier;

static const char *valid_twin(void)
{
	const char *twin = getenv(TWIN_VARIABLE);
	return option_is_valid(twin) ? twin : NULL;
}

void client_init(void)
{
	bool is_srun = spank_context() == S_CTX_LOCAL;

	unsetenv(REMOTE_CARRIER_VARIABLE);
	unsetenv(INHERITED_VARIABLE);
	if (!is_srun || !getenv("SLURM_JOB_ID")) { /* this command makes a new job */
		unsetenv(CARRIER_VARIABLE);
		unsetenv(SPARE_VARIABLE);
	} else {
		setenv(INNER_VARIABLE, "1", 1);
		if (getenv(SPARE_VARIABLE))
			setenv(CARRIER_VARIABLE, getenv(SPARE_VARIABLE), 0);
	}

	/* srun reads the carrier before its own arguments, so the twin beats an inherited flag only. */
	twin_in_carrier = is_srun && valid_twin() && setenv(CARRIER_VARIABLE, valid_twin(), 1) == 0;
}

void client_after_options(const char *option, int options_given)
{
	/* Slurm keeps these in a job that has whole GPUs, where they are no longer true. */
	unsetenv(SHARDS_VARIABLE);
	unsetenv("SLURM_SHARD_MEM_PER_GPU");

	if (twin_in_carrier) {
		/* What srun was given is for its own step, not for the steps inside it. */
		if (getenv(SPARE_VARIABLE))
			setenv(CARRIER_VARIABLE, getenv(SPARE_VARIABLE), 1);
		else
			unsetenv(CARRIER_VARIABLE);
	} else if (spank_context() == S_CTX_LOCAL) {
		/* The parts of a heterogeneous job have other ids, yet are the same job. */
		const char *job = getenv("SLURM_HET_SIZE") ? NULL : getenv("SLURM_JOB_ID");

		if (job && options_given == 1 && getenv(CARRIER_VARIABLE))
			setenv(INHERITED_VARIABLE, job, 1);
		else
			unsetenv(INHERITED_VARIABLE);
	} else if (options_given) {
		setenv(SPARE_VARIABLE, option, 0);
	} else if (valid_twin()) {
		/* Not earlier, where it would beat an #SBATCH line. The carrier survives --export=NONE. */
		setenv(CARRIER_VARIABLE, valid_twin(), 1);
	}
}
