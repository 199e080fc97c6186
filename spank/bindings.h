/* The C side of shardguard/slurm/api.py, and the one place where the API's releases differ. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>

#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>

#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
static inline slurm_step_id_t job_named(uint32_t id)
{
	slurm_step_id_t whole_job = SLURM_STEP_ID_INITIALIZER;

	whole_job.job_id = id;
	return whole_job;
}
#else
#define job_named(id) (id)
#endif

static inline int load_job(job_info_msg_t **answer, uint32_t id)
{
	return slurm_load_job(answer, job_named(id), SHOW_ALL | SHOW_DETAIL | SHOW_LOCAL);
}

static inline int load_job_by_sluid(job_info_msg_t **answer, uint64_t sluid)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	return slurm_load_job_sluid(answer, sluid, SHOW_ALL | SHOW_DETAIL | SHOW_LOCAL);
#else
	(void)answer, (void)sluid;
	errno = ESLURM_INVALID_JOB_ID;
	return SLURM_ERROR;
#endif
}

static inline int notify_job(uint32_t id, char *message)
{
	return slurm_notify_job(job_named(id), message);
}

static inline uint32_t id_of(const job_info_t *job)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	return job->step_id.job_id;
#else
	return job->job_id;
#endif
}

/*
 * The name that means this job alone. One element of an array has the whole array's id, and so has the first
 * part of a heterogeneous job. Slurm cancels the parts only together, so `by_part` is for updates.
 */
static inline int exact_name(uint32_t id, int by_part, char *name, size_t size)
{
	job_info_msg_t *answer;

	if (load_job(&answer, id) != 0)
		return SLURM_ERROR;
	snprintf(name, size, "%u", id);
	for (const job_info_t *job = answer->job_array; job < answer->job_array + answer->record_count; job++) {
		if (id_of(job) == id && job->array_task_id != NO_VAL)
			snprintf(name, size, "%u_%u", job->array_job_id, job->array_task_id);
		else if (id_of(job) == id && job->het_job_id && by_part)
			snprintf(name, size, "%u+%u", job->het_job_id, job->het_job_offset);
	}
	slurm_free_job_info_msg(answer);
	return SLURM_SUCCESS;
}

static inline int cancel_job(uint32_t id)
{
	char name[32];

	return exact_name(id, 0, name, sizeof name) != 0 ? SLURM_ERROR : slurm_kill_job2(name, SIGKILL, 0, NULL);
}

static inline int set_admin_comment(uint32_t id, char *text)
{
	job_array_resp_msg_t *parts = NULL;
	job_desc_msg_t update;
	char name[32];

	if (exact_name(id, 1, name, sizeof name) != 0)
		return SLURM_ERROR;
	slurm_init_job_desc_msg(&update);
	update.job_id_str = name;
	update.admin_comment = text;
	if (slurm_update_job2(&update, &parts) != 0)
		return SLURM_ERROR;

	/* For an element of an array, a refusal comes as a list of one code. */
	int refusal = parts && parts->job_array_count ? (int)parts->error_code[0] : 0;
	if (parts)
		slurm_free_job_array_resp(parts);
	errno = refusal;
	return refusal ? SLURM_ERROR : SLURM_SUCCESS;
}

/* What names the job's cgroup from 26.05 on; 0 before. */
static inline uint64_t sluid_of(const job_info_t *job)
{
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
	return job->step_id.sluid;
#else
	(void)job;
	return 0;
#endif
}

static inline int holds_nodes(const job_info_t *job)
{
	uint32_t state = job->job_state & JOB_STATE_BASE;
	return state == JOB_RUNNING || state == JOB_SUSPENDED;
}

static inline int is_suspended(const job_info_t *job)
{
	return (job->job_state & JOB_STATE_BASE) == JOB_SUSPENDED;
}

/* Whether it has lost nodes in this run. */
static inline int was_resized(const job_info_t *job)
{
	return job->resize_time && job->resize_time >= job->start_time;
}

/* The node's index into the job's gres_detail_str, or -1. */
static inline int node_position(const job_info_t *job, const char *node)
{
	void *nodes = slurm_hostlist_create(job->nodes); /* hostlist_t was itself a pointer until 23.11 */
	int position = nodes ? slurm_hostlist_find(nodes, node) : -1;

	slurm_hostlist_destroy(nodes);
	return position;
}
