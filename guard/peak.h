/* Keeps the ledger's summary of the job: its peaks, in whole GPU pages, and what makes them a poor guide. */
#ifndef GUARD_PEAK_H
#define GUARD_PEAK_H

#include "gpu.h"

/* As in shardguard/ledger.py. */
enum { RAN_OUT = 1, SIZED_ITSELF = 2, PARTIAL_STEP = 4 };

/* With the lock held, once the driver has given the memory. peak_check goes by the charge's own look at the
 * other slots, and peak_review looks again. Neither makes a system call unless there is a new peak. */
void peak_check(struct gpu *gpu);
void peak_review(struct gpu *gpu);

/* Without it. */
void peak_flag(struct gpu *gpu, unsigned flags);

#endif
