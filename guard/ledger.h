/* The file in which a job's processes on a node show each other what they hold. The caller holds the lock. */
#ifndef GUARD_LEDGER_H
#define GUARD_LEDGER_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* The seconds for which others wait for a context of unknown size. */
enum { LONGEST_GUESS = 20 };

/* What a process tells the others beside its use. */
struct ledger_note {
	uint32_t pid, pid_namespace; /* 0 until NVML has named the process */
	uint64_t context; /* the size of the last one that it made, or 0 */
	uint64_t guess_until; /* 0, or while it makes a context of unknown size, the end of the others' wait */
};

/* This process's place in the ledger for one GPU. Set `gpu` and `step`, and zero the rest. */
struct ledger_entry {
	uint64_t gpu, step; /* digests of the UUID and of the step's name */
	uint64_t held; /* the truth, of which the ledger has a copy */
	uint64_t risen; /* the sum of all its rises */
	uint64_t job_peak, own_peak; /* the mapped ledger's summary has at least these */
	struct ledger_note note;
	struct ledger *ledger; /* NULL: the process is on its own */
	uint32_t index;
	uint64_t turn, device, inode;
	time_t second; /* of the last ledger_verify */
};

struct use {
	uint64_t job, step;
};

/* Another process on the same GPU. */
struct ledger_peer {
	uint32_t next_index;
	bool in_step;
	uint64_t held;
	struct ledger_note note; /* all 0 from a release that writes none */
};

struct context_sizes {
	uint64_t smallest; /* 0: none is known */
	bool guessing;
};

/* What the job has done on one GPU, for its receipt. shardguard/ledger.py reads it. Figures only rise. */
struct ledger_summary {
	_Atomic uint64_t gpu; /* 0: unused */
	_Atomic uint64_t memory, total, shards;
	_Atomic uint64_t procs; /* the most that divided a step's share, or that used the GPU at once */
	_Atomic uint64_t peak, process_peak; /* of all processes together, and of any one */
	_Atomic uint64_t flags;
};

/* `path` may be NULL. */
void ledger_locate(const char *path);
/* NODE/jobs/ID/ledger, which no link in state_dir changes. It needs no lock. */
const char *ledger_path_end(void);
/* The clock of guess_until. */
uint64_t monotonic_seconds(void);

/* Call one of these two first after lock(). Each maps the ledger, or takes a new slot if ours was overwritten.
 * ledger_verify also makes sure that the file is whole and still at its path, which takes system calls.
 * ledger_check does that once a second. */
void ledger_check(struct ledger_entry *entry);
void ledger_verify(struct ledger_entry *entry);
void ledger_publish(struct ledger_entry *entry, uint64_t held);
/* What the other processes hold of the entry's GPU. */
struct use ledger_others(const struct ledger_entry *entry);
/* Strikes out the processes that have ended. */
void ledger_reap(struct ledger_entry *entry);

/* Call these only after ledger_verify. */
void ledger_publish_note(const struct ledger_entry *entry);
/* Start with a zeroed peer. False after the last one. */
bool ledger_next_peer(const struct ledger_entry *entry, struct ledger_peer *peer);
/* Over all notes on the GPU, this process's included. */
struct context_sizes ledger_contexts(const struct ledger_entry *entry);
/* NULL for a process that is on its own, or where a damaged file has no room. */
struct ledger_summary *ledger_summary(const struct ledger_entry *entry);

#endif
