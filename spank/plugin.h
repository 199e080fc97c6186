/* What the plugin's files share. None of it is exported. */
#ifndef SHARDGUARD_PLUGIN_H
#define SHARDGUARD_PLUGIN_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include <slurm/spank.h>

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

/* system.c */
const char *library_dir(void);
long long now_ms(void);
pid_t fork_detached(void);
void leave_slurm(int keep_fd, int also_keep_fd);

/* client.c: srun, sbatch and salloc */
void client_init(void);
void client_after_options(int options_given);

/* node.c: slurmd */
void node_start_inventory(const struct config *config);

/* state.c: a job's folder under state_dir */
struct job_state {
	int jobs_fd, dir_fd, lock_fd;
	char name[16], record[32];
	char ledger[PATH_MAX];
};
void state_join(struct job_state *state, const struct config *config, const char *node, uint32_t job_id);
void state_record_option(struct job_state *state, const char *step, const char *option);
void state_make_ledger(struct job_state *state, const struct config *config, const char *node, uid_t uid);
void state_leave(struct job_state *state);

/* Mapped by the step's slurmstepd, its policy process and its tasks. */
struct shared {
	int fault_reported;
	char last_words[1024]; /* why the policy process has gone */
};

/* step.c: slurmstepd, as root */
struct step {
	struct config config;
	bool has_shards, has_policy;
	uint32_t job_id, tasks;
	uid_t uid;
	char name[16], option[128];
	const char *node;
	struct job_state state;
	struct shared *shared;
	int policy_fd, lifeline_fd;
	char fault[256]; /* why the policy process was not started */
};
void step_init(spank_t spank);
void step_begin(struct step *step, spank_t spank, const char *option);
void step_end(struct step *step);

/* server.c: the policy process */
_Noreturn void server_run(const struct step *step, spank_t spank, int fd, int lifeline);

/* task.c: each task, just before it is executed */
void task_apply_policy(const struct step *step, spank_t spank);

#endif
