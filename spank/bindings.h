/* The C side of shardguard/slurm/api.py, and the one place where the API's releases differ. */
#include <errno.h>

#include <slurm/slurm_errno.h>
#include <slurm/slurmdb.h>

#define SHOWN (SHOW_ALL | SHOW_DETAIL | SHOW_LOCAL)

/* From 26.05 a job is named by a step's id, and has a SLUID, which names its cgroup. */
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
static inline slurm_step_id_t job_named(uint32_t id)
{
	slurm_step_id_t whole_job = SLURM_STEP_ID_INITIALIZER;

	whole_job.job_id = id;
	return whole_job;
}
#define id_of(job) ((job)->step_id.job_id)
#define sluid_of(job) ((job)->step_id.sluid)
#define load_job_by_sluid(answer, sluid) slurm_load_job_sluid(answer, sluid, SHOWN)
#else
#define job_named(id) (id)
#define id_of(job) ((job)->job_id)
#define sluid_of(job) 0
#define load_job_by_sluid(answer, sluid) (errno = ESLURM_INVALID_JOB_ID, SLURM_ERROR)
#endif

/*
 * Until 23.02, libslurm loads its select plugins only when it first reads a job. This public call loads them
 * without a request, and then fails for want of a node.
 */
#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 2, 0)
#define load_plugins() slurm_get_select_nodeinfo(NULL, SELECT_NODEDATA_PTR, NODE_STATE_UNKNOWN, NULL)
#else
#define load_plugins() 0
#endif

/* cffi calls a macro as it does a function. */
#define load_job(answer, id) slurm_load_job(answer, job_named(id), SHOWN)
#define notify_job(id, message) slurm_notify_job(job_named(id), message)
