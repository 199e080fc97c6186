/* The plan, the job's ledger, and this process's account with each GPU's budget. Memory is charged before the driver
 * is asked for it, and credited after the driver has taken it back. LOCKED marks what needs the lock held; call the
 * rest without it. */
#pragma once

#include "base.h"

#define LOCKED

/* plan.c: SHARDGUARD_PLAN, as shardguard/plan.py writes it, and the budgets that follow. It keeps no state.
 *
 *     step=0 view=1 reserve=943718400 scale=5126409 gres=shard:a100 gpu=ID,UUID,MEMORY,TOTAL,JOB,STEP,PROCS gpu=...
 */
#define PLAN_VARIABLE "SHARDGUARD_PLAN"
#define LEDGER_VARIABLE "SHARDGUARD_LEDGER"

enum { MAX_GPUS = 64, NAME_SIZE = 80, UUID_SIZE = 16 };

struct share {
	char id[NAME_SIZE], uuid[NAME_SIZE];
	uint64_t memory; /* 0: unknown */
	uint64_t total, job, step, procs; /* the first three are shards */
	uint64_t slice; /* microseconds, for all of the job's contexts together. 0: the driver's own stay */
};

struct plan {
	uint64_t step; /* a digest of its name */
	uint64_t reserve, headroom;
	bool view, has_slices;
	bool lacks_uuid; /* so a device's index is needed */
	char gres[NAME_SIZE]; /* "shard" or "shard:TYPE", or "" where no --gres can be advised */
	uint64_t by_size; /* the processes that --shard-mem was for, or 0 */
	char larger[NAME_SIZE]; /* the type of a larger GPU, or "" */
	uint64_t larger_memory, larger_total;
	int count;
	struct share shares[MAX_GPUS];
};

/* A card or a MIG instance, as the driver shows it to this process. */
struct device {
	unsigned char uuid[UUID_SIZE];
	uint64_t memory; /* 0: unknown */
	int index, count; /* NVML's, among so many cards. A count of 0: unknown */
	bool is_unified; /* its memory is the host's */
};

struct limits {
	const struct share *share;
	bool is_named; /* false: the device is none of the plan's, and the share stands in */
	uint64_t job, step; /* budgets; 0 where no size is known */
	uint64_t reserve; /* of the step's budget, what CUDA's total leaves out for a context and its libraries */
};

const char *plan_parse(const char *text, struct plan *plan); /* NULL, or what is wrong with the text */
struct limits plan_limits(const struct plan *plan, const struct device *device);
/* Reads "GPU-" or "MIG-" and a UUID, which CUDA allows to be cut short. Gives how many digits it has, or 0. */
int uuid_parse(const char *name, unsigned char uuid[UUID_SIZE]);
int64_t plan_number(const char *text, const char *key, int64_t otherwise); /* a key ends in = */
bool read_count(const char *text, const char *ends, uint64_t *count); /* digits, up to the end or to one of `ends` */
uint64_t digest(const void *bytes, size_t length);

/* ledger.c: the file in which a job's processes on a node show each other what they hold.
 * An entry is this process's place there for one GPU. Set `gpu` and `step`, and zero the rest. */
struct ledger_entry {
	uint64_t gpu, step; /* digests of the UUID and of the step's name */
	uint64_t held; /* the truth, of which the ledger has a copy */
	uint64_t job_peak, own_peak, shared_peak; /* the mapped ledger has at least these */
	struct ledger *ledger; /* NULL: the process is on its own */
	uint32_t index;
	uint64_t turn, device, inode;
	time_t second; /* of the last ledger_verify */
};

struct use {
	uint64_t job, step;
};

/* The job's or step's processes that hold memory of a GPU, with this one. */
struct holders {
	unsigned count, pid; /* the id is that of the largest, if it is another process */
	uint64_t most;
};

/* What the job has done on one GPU, for its receipt. shardguard/state/ledger.py reads it. Figures only rise. */
struct ledger_summary {
	_Atomic uint64_t gpu; /* 0: unused */
	_Atomic uint64_t memory, total, shards;
	_Atomic uint64_t procs; /* the most that divided a step's share, or that used the GPU at once */
	_Atomic uint64_t peak, process_peak; /* of all processes together, and of any one */
	_Atomic uint64_t flags;
};
enum { RAN_OUT = 1, SIZED_ITSELF = 2, PARTIAL_STEP = 4, CROWDED_OUT = 8 };

/* The same over all GPUs. */
struct ledger_tally {
	_Atomic uint64_t need; /* the least budget that would have granted the latest refused request */
	_Atomic uint64_t stuck; /* processes that got no more memory after a refusal */
	_Atomic uint64_t unfinished; /* entries that have had memory, and whose process has not called exit or _exit(0) */
	_Atomic uint64_t shared_peak; /* no process held more while several divided a share, or used a GPU */
};

extern const char *ledger_path;
void ledger_mark_missed(void); /* the job's peaks are incomplete */
/* Call one of these two first after lock(). Each maps the ledger, or takes a new slot if ours was overwritten.
 * ledger_verify also makes sure that the file is whole and still at its path, which takes system calls.
 * ledger_check does that once a second. */
LOCKED void ledger_check(struct ledger_entry *entry);
LOCKED void ledger_verify(struct ledger_entry *entry);
LOCKED void ledger_reap(struct ledger_entry *entry); /* verifies, and strikes out the processes that have ended */
LOCKED void ledger_publish(struct ledger_entry *entry, uint64_t held);
LOCKED struct use ledger_others(const struct ledger_entry *entry); /* what the other processes hold of its GPU */
LOCKED struct holders ledger_holders(const struct ledger_entry *entry, bool in_step);
/* A process that is on its own, or whose damaged file has no room, gets figures that nobody else reads.
 * Call ledger_verify before the second. */
LOCKED struct ledger_tally *ledger_tally(const struct ledger_entry *entry);
LOCKED struct ledger_summary *ledger_summary(const struct ledger_entry *entry);

/* budget.c. The fields after `ordinal` are under the lock. */
struct gpu {
	struct device device;
	struct limits limits;
	_Atomic int ordinal; /* for messages: CUDA's, or until that is known the share's place in the plan */
	struct ledger_entry entry;
	struct use others; /* what the other processes held at the last look */
	uint64_t explained; /* the card's free memory plus the job's use, when a program last asked what is free */
	time_t reaped; /* the second in which that question last led to ledger_reap */
	unsigned channel_groups;
	uint64_t context, before_context; /* what the latest context took as it was made, and what was held before */
	struct ledger_entry contexts; /* holds their number, under a name that no GPU has, so no budget counts it */
	bool is_renewing; /* a thread is sending the kernel a time slice */
	_Atomic uint64_t accepted_slice; /* the latest that the kernel took */
};

extern struct plan plan;
LOCKED bool budget_charge_quickly(struct gpu *gpu, uint64_t bytes); /* false: budget_charge has to decide */
bool budget_charge(struct gpu *gpu, uint64_t bytes);
LOCKED void budget_exchange(struct gpu *gpu, uint64_t credit, uint64_t charge); /* past the budget, if need be */
void budget_credit(struct gpu *gpu, uint64_t bytes);
uint64_t budget_left(struct gpu *gpu, uint64_t free_on_card); /* the second is the driver's present figure */

/* peak.c. Call peak_check once the driver has given the memory. It makes a system call only for a new peak. */
LOCKED void peak_check(struct gpu *gpu);
void peak_flag(struct gpu *gpu, unsigned flags);

/* holdings.c: what the process holds, by the handle or address that the driver has for it.
 *
 * A holding goes only after the driver has freed its object, and by then another thread may have used the same key
 * for a new one. So a thread reads `holdings_mark` before it calls the driver, and then ends no holding made since.
 * A new holding ends any old one with its key. Adding or ending a holding may move the others. */

/* The kernel driver's objects; CUDA's managed memory, and its pools; the channel groups that have a time slice. */
enum kind { OBJECTS, MANAGED, POOLS, CONTEXTS, KINDS };

struct holding {
	uint64_t key, serial; /* a serial of 0: a vacant place */
	struct gpu *gpu;
	uint64_t bytes;
	void (*end)(const struct holding *); /* settles its account. NULL: a credit of its bytes */
	/* Managed memory's context or pool; a number that all handles of one object share; a context's descriptor. */
	uint64_t owner; /* may be 0 */
	uint32_t class, parent, device; /* of an object */
	uint32_t slice; /* of a context: the latest that was sent */
};
typedef bool holding_test(const struct holding *holding, const void *how);
holding_test has_same_owner; /* as another holding */

extern _Atomic uint64_t holdings_mark;
LOCKED void holdings_add(enum kind kind, uint64_t key, struct holding holding);
LOCKED struct holding *holdings_find(enum kind kind, uint64_t key);
LOCKED struct holding *holdings_search(enum kind kind, holding_test *chosen, const void *how, struct holding *from);
LOCKED void holdings_drop(enum kind kind, struct holding *holding, uint64_t mark); /* which may be NULL */
LOCKED void holdings_sweep(enum kind kind, uint64_t mark, holding_test *chosen, const void *how);
LOCKED void holdings_forget(void);

/* refusal.c. A refusal that stands is marked for the job's receipt, and told if it is the process's first of its kind.
 * libcuda asks the kernel twice, and may free its pools' spare memory in between. So one that is not final stands
 * only once the thread is refused again, or the process exits, without having got that much. */
enum refusal { BY_BUDGET, FINAL, BY_CARD }; /* FINAL is the budget's too */
void note_refusal(struct gpu *gpu, uint64_t bytes, enum refusal how);
LOCKED void note_grant(uint64_t bytes);
LOCKED void refusals_forget(void);
void note_need(struct gpu *gpu, uint64_t need); /* a refusal stands, also one by a framework's own cap */
LOCKED void refusals_conclude(void); /* the undecided refusal stands, if there is one. It lets the lock go */
void report_uncounted(void); /* says once that the process has GPU memory that is not counted */

/* process.c */
struct job_variables {
	const char *plan, *ledger; /* their values, or NULL */
};
struct job_variables find_plan(char *const env[]);
extern char *inherited[3]; /* the environment that the process started with, as far as it is those two */
void measure_context(bool is_made); /* before and after the driver makes one */
bool guarding(void); /* whether there is a plan to enforce. The first call reads it */
LOCKED struct gpu *gpu_enter(const struct device *device); /* NULL: it is new, and its size is unknown */
extern struct gpu *_Atomic gpus_by_ordinal[MAX_GPUS]; /* CUDA's devices, as far as they have been met */
