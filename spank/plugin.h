/* What the plugin's files share. None of it is exported. */
#ifndef SHARDGUARD_PLUGIN_H
#define SHARDGUARD_PLUGIN_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/spank.h>

#include "launch.h"

#define SHARDS_VARIABLE "SLURM_SHARDS_ON_NODE"
#define SLURM_LIMIT_VARIABLE "SLURM_SHARD_MEM_PER_GPU"
#define TWIN_VARIABLE "SHARDGUARD"
/* How Slurm hands an option from sbatch or salloc to the job's own srun commands. */
#define CARRIER_VARIABLE "SLURM_SPANK__SLURM_SPANK_OPTION_shardguard_shardguard"
/* From srun to slurmstepd: the option was not typed, but inherited from the job with this id. */
#define INHERITED_VARIABLE "SLURM_SHARDGUARD_INHERITED"

/* config.c: the settings that must hold even where Python cannot run. The policy reports bad values. */
struct config {
	int timeout_ms;
	bool fail_on_error;
	bool needs_ledger;
	char state_dir[1025];
	int count; /* the plugstack line's words, for the policy */
	char **words;
};
void config_read(struct config *config, int count, char **words);

/* client.c: srun, sbatch and salloc */
void client_init(void);
void client_after_options(int options_given);

/* shard_mem.c: the same commands. `option` is the value of --shardguard, and `words` are the plugstack line's. */
void shard_mem_register(spank_t spank);
void shard_mem_apply(spank_t spank, const char *option, int count, char **words);

/* slurmd.c */
void slurmd_start_agent(const struct config *config);

/* state.c: a job's folder under state_dir */
#define RECORD_FILE "record"
struct job_state {
	int node_fd, jobs_fd, recent_fd, dir_fd, lock_fd;
	char name[16], record[32];
	char ledger[PATH_MAX];
	int error; /* the errno for which the job has no folder, no ledger or no blocks for it */
};
void state_open(struct job_state *state, const struct config *config, const char *node);
void state_join(struct job_state *state, const struct config *config, uint32_t job_id);
void state_record_option(struct job_state *state, const char *step, const char *option);
void state_make_ledger(struct job_state *state, const struct config *config, const char *node, uid_t uid);
bool state_ledger_is_used(const struct job_state *state);
void state_mark_incomplete(const struct job_state *state);
bool state_is_incomplete(const struct job_state *state);
void state_start_tasks(const struct job_state *state);
bool state_end_tasks(const struct job_state *state); /* whether no other step of the job has tasks here */
void state_leave(struct job_state *state);

/* counts.c: the first slots of shardguard/node/launches.py. The policy names the others. */
enum { STARTED_WARM, STARTED_EMBEDDED, UNCAPPED_AFTER_FAULT, FAILED_AFTER_FAULT };
void counts_open(int node_fd);
void count_launch(unsigned slot);

struct receipt {
	bool is_open;
	int ends[2]; /* the first task's standard error waits in this socket pair */
	uint32_t exited;
	int latest; /* the task that exited last */
};

/* step.c: slurmstepd, as root */
struct step {
	struct config config;
	bool has_shards, has_policy, is_warm;
	uint32_t job_id, tasks;
	uid_t uid;
	char name[16], option[128];
	const char *node;
	struct job_state state;
	struct shared *shared;
	struct launch launch;
	struct receipt receipt;
	int policy_fd, lifeline_fd, page_fd, query_fd;
	char fault[256]; /* why the policy process was not started */
};
void step_begin(struct step *step, spank_t spank, const char *option);
void step_end(struct step *step);

/* query.c: puts the job's record in the shared page. Gives the QUERY channel, if that is still under way. */
int query_start(const struct step *step, spank_t spank);

/* policy.c: sets policy_fd and lifeline_fd */
bool policy_start(struct step *step, bool warm);

/* receipt.c: slurmstepd, except for receipt_offer_output, which a task calls */
void receipt_begin(struct step *step);
void receipt_offer_output(const struct step *step, spank_t spank);
void receipt_task_exit(struct step *step, spank_t spank);

/* task.c: each task, just before it is executed */
void task_apply_policy(struct step *step, spank_t spank);

#endif
