/* What the process holds, by the address or handle that the driver gave for it.
 *
 * A record goes only after the driver has freed its object, and by then another thread may have been given
 * the same key for a new one. So a thread takes a mark before it calls the driver and then touches no record
 * made since, and a new record ends any old one with its key. */
#ifndef GUARD_RECORDS_H
#define GUARD_RECORDS_H

#include <stdbool.h>
#include <stdint.h>

enum kind { ADDRESSES, ARRAYS, CONTEXTS, HANDLES, MAPPINGS, KINDS };

struct record;
/* Settles a record's account, with the lock held. */
typedef void record_end(const struct record *);

struct record {
	uint64_t key, bytes;
	struct gpu *gpu;
	uint64_t owner; /* the context, the pool or, for a mapping, the handle */
	record_end *end; /* NULL: a credit of its bytes */
	uint64_t serial; /* 0: a vacant place */
	uint64_t references;
};

uint64_t records_mark(void);
/* With one reference. */
void records_add(enum kind kind, uint64_t key, struct gpu *gpu, uint64_t bytes, uint64_t owner, record_end *end);
/* Drops a reference to the record, if there is one from before the mark. Says whether there was. */
bool records_drop(enum kind kind, uint64_t key, uint64_t mark);

/* With the lock held. */
void records_add_locked(enum kind kind, uint64_t key, struct gpu *gpu, uint64_t bytes, uint64_t owner,
			record_end *end);
struct record *records_find(enum kind kind, uint64_t key);
bool records_drop_locked(enum kind kind, uint64_t key, uint64_t mark);
/* Ends each record from before the mark that `chosen` picks. */
void records_sweep(enum kind kind, uint64_t mark, bool chosen(const struct record *, const void *), const void *how);
void records_forget(void);

#endif
