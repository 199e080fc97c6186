/* slurmstepd, as root, once per step and node: prepare what the tasks share, and start the policy early. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "option.h"
#include "plugin.h"

static bool job_has(spank_t spank, const char *variable)
{
	char first[2];
	return spank_getenv(spank, variable, first, sizeof first) != ESPANK_ENV_NOEXIST;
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
	state_join(&step->state, &step->config, step->job_id);
	if (option_is_valid(step->option))
		state_record_option(&step->state, step->name, step->option);
	if (step->config.needs_ledger || option_needs_ledger(step->option))
		state_make_ledger(&step->state, &step->config, step->node, step->uid);
	receipt_begin(step);
}

static bool share_page(struct step *step)
{
	void *page = MAP_FAILED;

	step->page_fd = memfd_create("shardguard", MFD_CLOEXEC);
	if (step->page_fd >= 0 && ftruncate(step->page_fd, sizeof *step->shared) == 0)
		page = mmap(NULL, sizeof *step->shared, PROT_READ | PROT_WRITE, MAP_SHARED, step->page_fd, 0);
	step->shared = page == MAP_FAILED ? NULL : page;
	return step->shared;
}

static bool describe_launch(struct step *step, spank_t spank)
{
	static char *facts[16]; /* receipt.c adds one */
	struct launch *launch = &step->launch;
	char stepd[PATH_MAX] = "";
	bool complete = true;

	*launch = (struct launch){
		.uid = step->uid, .tasks = step->tasks, .timeout_ms = step->config.timeout_ms, .started_ms = now_ms(),
		.facts = facts, .word_count = step->config.count, .words = step->config.words,
	};
	if (readlink("/proc/self/exe", stepd, sizeof stepd - 1) < 0)
		stepd[0] = '\0';

#define FACT(...) (complete &= asprintf(&facts[launch->fact_count++], __VA_ARGS__) >= 0)
	FACT("job=%u", step->job_id);
	FACT("step=%s", step->name);
	FACT("tasks=%u", step->tasks);
	FACT("shards=%d", step->has_shards);
	FACT("node=%s", step->node);
	FACT("option=%s", step->option);
	FACT("ledger=%s", step->state.ledger);
	FACT("state_error=%s", step->state.error ? strerror(step->state.error) : "");
	FACT("daemon_uid=%u", geteuid());
	FACT("stepd=%s", stepd);
	FACT("started_ms=%lld", launch->started_ms);

	spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &launch->groups, &launch->group_count);
	return complete && spank_get_item(spank, S_JOB_GID, &launch->gid) == ESPANK_SUCCESS;
}

static bool start_policy(struct step *step, spank_t spank)
{
	if (!share_page(step) || !describe_launch(step, spank))
		return false;
	if (step->has_shards)
		step->query_fd = query_start(step, spank);
	if (!policy_start(step, true) && !policy_start(step, false))
		return false;
	count_launch(step->is_warm ? STARTED_WARM : STARTED_EMBEDDED);
	return true;
}

void step_begin(struct step *step, spank_t spank, const char *option)
{
	uint32_t id = SLURM_EXTERN_CONT;

	spank_get_item(spank, S_JOB_STEPID, &id);
	step->has_shards = job_has(spank, SHARDS_VARIABLE);
	step->has_policy = id != SLURM_EXTERN_CONT && (step->has_shards || job_has(spank, "SHARDGUARD_WROTE") ||
						       job_has(spank, "SHARDGUARD_PLAN"));
	if (!step->has_policy)
		return;

	step->policy_fd = step->lifeline_fd = step->page_fd = step->query_fd = -1;
	step->state = (struct job_state){ .node_fd = -1, .jobs_fd = -1, .recent_fd = -1, .dir_fd = -1, .lock_fd = -1 };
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
	state_open(&step->state, &step->config, step->node);
	if (step->has_shards) {
		keep_state(step);
		counts_open(step->state.node_fd);
	}
	if (!start_policy(step, spank))
		snprintf(step->fault, sizeof step->fault, "cannot start the policy: %s", strerror(errno));
}

void step_end(struct step *step)
{
	if (!step->has_policy)
		return;
	int *own[] = { &step->policy_fd, &step->lifeline_fd, &step->page_fd, &step->query_fd };

	for (size_t i = 0; i < sizeof own / sizeof *own; i++)
		close_fd(own[i]);
	state_leave(&step->state);
	step->has_policy = false;
}
