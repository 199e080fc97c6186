/* The file in which a job's processes on a node show each other what they hold. The caller holds the lock. */
#ifndef GUARD_LEDGER_H
#define GUARD_LEDGER_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* This process's place in the ledger for one GPU. Set `gpu` and `step`, and zero the rest. */
struct ledger_entry {
	uint64_t gpu, step; /* digests of the UUID and of the step's name */
	uint64_t held; /* the truth, of which the ledger has a copy */
	struct ledger *ledger; /* NULL: the process is on its own */
	uint32_t index;
	uint64_t turn, device, inode;
	time_t second; /* of the last ledger_verify */
};

struct use {
	uint64_t job, step;
};

/* `path` may be NULL. */
void ledger_locate(const char *path);
/* Call one of these two first after lock(). Each maps the ledger, or takes a new slot if ours was overwritten.
 * ledger_verify also makes sure that the file is whole and still at its path, which takes system calls.
 * ledger_check does that once a second. */
void ledger_check(struct ledger_entry *entry);
void ledger_verify(struct ledger_entry *entry);
void ledger_publish(struct ledger_entry *entry, uint64_t held);
/* What all processes hold of the entry's GPU, this one included. */
struct use ledger_use(const struct ledger_entry *entry);
/* Strikes out the processes that have ended. */
void ledger_reap(struct ledger_entry *entry);

#endif
