/* slurmstepd, as root, once per step and node: prepare what the tasks share, and start the policy early. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "option.h"
#include "plugin.h"

static bool job_has(spank_t spank, const char *variable)
{
	char first[2];
	return spank_getenv(spank, variable, first, sizeof first) != ESPANK_ENV_NOEXIST;
}

void step_init(spank_t spank)
{
	/* An older Slurm never sets this, so it can only be the user's own. */
	if (SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(26, 11, 0) && job_has(spank, SHARDS_VARIABLE))
		spank_unsetenv(spank, SLURM_LIMIT_VARIABLE);
}

/* Gives the flag if it was inherited from this very job, which `srun --jobid` can leave; otherwise "". */
static const char *if_own_jobs(spank_t spank, const char *flag)
{
	char from[16] = "", job[16] = "";

	spank_getenv(spank, INHERITED_VARIABLE, from, sizeof from);
	spank_getenv(spank, "SLURM_JOB_ID", job, sizeof job);
	return strcmp(from, job) == 0 ? flag : "";
}

static void take_option(struct step *step, spank_t spank, const char *variable)
{
	char value[sizeof step->option];

	if (!step->option[0] && spank_getenv(spank, variable, value, sizeof value) == ESPANK_SUCCESS &&
	    option_is_valid(value))
		strcpy(step->option, value);
}

/* A typed flag, or else the twin, or else an inherited flag. */
static void choose_option(struct step *step, spank_t spank, const char *flag, bool is_batch)
{
	bool inherited = job_has(spank, INHERITED_VARIABLE);

	snprintf(step->option, sizeof step->option, "%s", inherited ? "" : flag);
	if (is_batch) /* Slurm 22.05 passes no option here under --export=NONE */
		take_option(step, spank, CARRIER_VARIABLE);
	take_option(step, spank, TWIN_VARIABLE);
	if (inherited && !step->option[0])
		snprintf(step->option, sizeof step->option, "%s", if_own_jobs(spank, flag));
}

static void keep_state(struct step *step)
{
	/* Also without an option, so that `shardguard watch` can tell "none" from a record that is lost. */
	state_join(&step->state, &step->config, step->node, step->job_id);
	if (option_is_valid(step->option))
		state_record_option(&step->state, step->name, step->option);
	if (step->config.needs_ledger || option_needs_ledger(step->option))
		state_make_ledger(&step->state, &step->config, step->node, step->uid);
}

static int start_policy(struct step *step, spank_t spank)
{
	int ends[2], lifeline[2];
	void *page = mmap(NULL, sizeof *step->shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (page == MAP_FAILED)
		return -1;
	step->shared = page;
	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0 ||
	    pipe2(lifeline, O_CLOEXEC) != 0)
		return -1;

	pid_t policy = fork_detached();
	if (policy == 0)
		server_run(step, spank, ends[1], lifeline[0]);
	step->policy_fd = ends[0];
	step->lifeline_fd = lifeline[1];
	close(ends[1]);
	close(lifeline[0]);
	return policy < 0 ? -1 : 0;
}

void step_begin(struct step *step, spank_t spank, const char *option)
{
	uint32_t id = SLURM_EXTERN_CONT;

	spank_get_item(spank, S_JOB_STEPID, &id);
	step->has_shards = job_has(spank, SHARDS_VARIABLE);
	step->has_policy = id != SLURM_EXTERN_CONT && (step->has_shards || job_has(spank, "SHARDGUARD_WROTE"));
	if (!step->has_policy)
		return;

	step->policy_fd = step->state.jobs_fd = step->state.dir_fd = step->state.lock_fd = -1;
	spank_get_item(spank, S_JOB_ID, &step->job_id);
	spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &step->tasks);
	if (id == SLURM_BATCH_SCRIPT || id == SLURM_INTERACTIVE_STEP) {
		strcpy(step->name, id == SLURM_BATCH_SCRIPT ? "batch" : "interactive");
		step->tasks = 1;
	} else {
		snprintf(step->name, sizeof step->name, "%u", id);
	}

	choose_option(step, spank, option, id == SLURM_BATCH_SCRIPT);

	step->node = getenv("SLURMD_NODENAME"); /* this process's own, which no job can set */
	if (!step->node || spank_get_item(spank, S_JOB_UID, &step->uid) != ESPANK_SUCCESS) {
		strcpy(step->fault, "Slurm gave no node name or user for this step");
		return;
	}
	if (step->has_shards)
		keep_state(step);
	if (start_policy(step, spank) != 0)
		snprintf(step->fault, sizeof step->fault, "cannot start the policy: %s", strerror(errno));
}

void step_end(struct step *step)
{
	if (!step->has_policy)
		return;
	if (step->policy_fd >= 0) {
		close(step->policy_fd);
		close(step->lifeline_fd);
	}
	state_leave(&step->state);
	step->has_policy = false;
}
