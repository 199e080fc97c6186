/* What the plugin's files share. None of it is exported. */
#ifndef SHARDGUARD_PLUGIN_H
#define SHARDGUARD_PLUGIN_H

#include <stdint.h>
#include <stdio.h>

#include <slurm/spank.h>

#include "policy.h"

#define SHARDS_VARIABLE "SLURM_SHARDS_ON_NODE"
#define ASKED_VARIABLE "SLURM_SHARDGUARD_ASKED" /* what --shard-mem promised */
#define TWIN_VARIABLE "SHARDGUARD"
/* How Slurm hands an option from sbatch or salloc to the job's own srun commands. */
#define CARRIER_VARIABLE "SLURM_SPANK__SLURM_SPANK_OPTION_shardguard_shardguard"
/* A copy, for scripts that drop Slurm's variables before an inner srun, as Snakemake does. */
#define SPARE_VARIABLE "SHARDGUARD_JOB_OPTION"
/* From srun to slurmstepd: the option was not typed, but inherited from the job with this id. */
#define INHERITED_VARIABLE "SLURM_SHARDGUARD_INHERITED"
#define INNER_VARIABLE "SLURM_SHARDGUARD_INNER" /* the same way: this srun runs inside a job */

/* config.c: the settings that must hold even where Python cannot run. The policy reports bad values. */
struct config {
	int timeout_ms;
	bool fail_on_error;
	char state_dir[1025];
	int count; /* the plugstack line's words, for the policy */
	char **words;
};
void config_read(struct config *config, int count, char **words);

/* client.c: srun, sbatch and salloc */
void client_init(void);
void client_after_options(const char *option, int options_given);

/* private.c: `option` is the value of --shardguard, and `words` are the plugstack line's. */
void shard_mem_register(spank_t spank);
void shard_mem_apply(spank_t spank, const char *option, int count, char **words);
void append_to_output(void);

/* slurmd.c */
void slurmd_start_agent(const struct config *config);

/* node_dir.c. The slots are the first of shardguard/state/launches.py; the policy names the others. */
enum { STARTED_WARM, STARTED_EMBEDDED, UNCAPPED_AFTER_FAULT, FAILED_AFTER_FAULT };
int node_dir_open(const char *state_dir, const char *node); /* -1 with errno set */
void counts_open(int node_fd);
void count_launch(unsigned slot);

/* stepd.c: slurmstepd, as root */
enum { TAKE, POST }; /* the mailbox's ends */
struct step {
	struct config config;
	bool has_shards, has_policy, is_warm, has_ended, may_grow;
	bool is_tracked; /* under cgroup v2, Slurm takes slurmstepd's forks for the step's own processes */
	pid_t stepd;
	uint32_t job_id, tasks, exited;
	int latest, status; /* the task that exited last, and the status of the first that failed */
	char name[16];
	FILE *fact_writer; /* it fills `facts` */
	char *facts;
	size_t facts_length;
	struct shared *shared;
	int policy_fd, lifeline_fd, page_fd, node_fd, mailbox[2];
	char fault[256]; /* why the policy process was not started */
};
/* For shardguard/launch/facts.py. A later fact replaces an earlier one of the same key. */
#define FACT(format, ...) fprintf(step->fact_writer, format "%c", __VA_ARGS__, '\0')
void stepd_begin(struct step *step, spank_t spank, const char *flag);
void stepd_task_exit(struct step *step, spank_t spank);
void stepd_exit(struct step *step);

/* handoff.c: sets policy_fd, lifeline_fd, is_warm and is_tracked */
bool handoff(struct step *step, bool may_be_warm);

/* task.c: each task, just before it is executed */
void task_apply_policy(struct step *step, spank_t spank);

#endif
