/* Hash tables with linear probing. Their memory is mapped, because a program's malloc may itself call CUDA. */
#include "records.h"

#include <sys/mman.h>

#include "budget.h"
#include "lock.h"
#include "message.h"
#include "speed.h"

enum { FIRST_BITS = 8 };

static struct table {
	struct record *places;
	size_t capacity, count;
	int bits;
} tables[KINDS];

static _Atomic uint64_t last_serial;

uint64_t records_mark(void)
{
	return last_serial;
}

static size_t home(const struct table *table, uint64_t key)
{
	return key * 0x9e3779b97f4a7c15u >> (64 - table->bits);
}

/* The key's record, or the vacant place where it would go. */
static struct record *place_for(const struct table *table, uint64_t key)
{
	size_t i = home(table, key);
	while (table->places[i].serial && table->places[i].key != key)
		i = (i + 1) & (table->capacity - 1);
	return &table->places[i];
}

COLD static bool grow(struct table *table)
{
	struct table larger = {.bits = table->bits ? table->bits + 1 : FIRST_BITS, .count = table->count};
	larger.capacity = (size_t)1 << larger.bits;
	larger.places = mmap(NULL, larger.capacity * sizeof *larger.places, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (larger.places == MAP_FAILED)
		return false;
	for (size_t i = 0; i < table->capacity; i++)
		if (table->places[i].serial)
			*place_for(&larger, table->places[i].key) = table->places[i];
	if (table->places)
		munmap(table->places, table->capacity * sizeof *table->places);
	*table = larger;
	return true;
}

static void settle(const struct record *record)
{
	if (record->end)
		record->end(record);
	else
		budget_exchange(record->gpu, record->bytes, 0);
}

static void end(struct table *table, struct record *record)
{
	settle(record);
	size_t mask = table->capacity - 1, hole = (size_t)(record - table->places);
	for (size_t i = (hole + 1) & mask; table->places[i].serial; i = (i + 1) & mask) {
		if (((i - home(table, table->places[i].key)) & mask) >= ((i - hole) & mask)) {
			table->places[hole] = table->places[i];
			hole = i;
		}
	}
	table->places[hole].serial = 0;
	table->count--;
}

/* Where there is no room, the record is settled at once. */
COLD static void do_without(struct gpu *gpu, uint64_t bytes, uint64_t owner, record_end *ending)
{
	settle(&(struct record){.bytes = bytes, .gpu = gpu, .owner = owner, .end = ending, .serial = UINT64_MAX});
	SAY_ONCE("the driver layer is out of host memory, and some GPU memory goes uncounted");
}

void records_add_locked(enum kind kind, uint64_t key, struct gpu *gpu, uint64_t bytes, uint64_t owner,
			record_end *ending)
{
	struct table *table = &tables[kind];
	if (table->count < table->capacity / 2 || grow(table)) {
		uint64_t serial = last_serial + 1;
		struct record *place = place_for(table, key);
		if (place->serial)
			settle(place);
		else
			table->count++;
		*place = (struct record){key, bytes, gpu, owner, ending, serial, .references = 1};
		atomic_store_explicit(&last_serial, serial, memory_order_release);
	} else {
		do_without(gpu, bytes, owner, ending);
	}
}

void records_add(enum kind kind, uint64_t key, struct gpu *gpu, uint64_t bytes, uint64_t owner, record_end *ending)
{
	lock();
	records_add_locked(kind, key, gpu, bytes, owner, ending);
	unlock();
}

struct record *records_find(enum kind kind, uint64_t key)
{
	struct record *record = tables[kind].count ? place_for(&tables[kind], key) : NULL;
	return record && record->serial ? record : NULL;
}

bool records_drop_locked(enum kind kind, uint64_t key, uint64_t mark)
{
	struct record *record = records_find(kind, key);
	if (!record || record->serial > mark)
		return false;
	if (!--record->references)
		end(&tables[kind], record);
	return true;
}

bool records_drop(enum kind kind, uint64_t key, uint64_t mark)
{
	lock();
	bool found = records_drop_locked(kind, key, mark);
	unlock();
	return found;
}

void records_sweep(enum kind kind, uint64_t mark, bool chosen(const struct record *, const void *), const void *how)
{
	struct table *table = &tables[kind];
	for (struct record *record = table->places; table->count && record < table->places + table->capacity; record++)
		while (record->serial && record->serial <= mark && chosen(record, how))
			end(table, record); /* which may move a later record here */
}

/* The tables stay mapped: another thread may have been replacing one at the fork. */
void records_forget(void)
{
	for (int kind = 0; kind < KINDS; kind++)
		tables[kind] = (struct table){0};
}
