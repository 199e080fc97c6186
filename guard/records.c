/* Hash tables with linear probing. Their memory is mapped, because a program's malloc may itself call CUDA. */
#include <sys/mman.h>

#include "accounts.h"

enum { FIRST_CAPACITY = 256 };

static struct table {
	struct record *places;
	size_t capacity, count; /* the capacity is a power of two */
} tables[KINDS];

_Atomic uint64_t records_mark;

static size_t home(const struct table *table, uint64_t key)
{
	return key * 0x9e3779b97f4a7c15u >> (64 - __builtin_ctzl(table->capacity));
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
	size_t capacity = table->capacity * 2 ?: FIRST_CAPACITY;
	struct table larger = {map_memory(capacity * sizeof *table->places), capacity, table->count};
	if (!larger.places)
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
	else if (record->bytes)
		budget_exchange(record->gpu, record->bytes, 0);
}

void records_add(enum kind kind, uint64_t key, struct record record)
{
	struct table *table = &tables[kind];
	record.key = key;
	record.serial = records_mark + 1;
	if (table->count >= table->capacity / 2 && !grow(table)) {
		settle(&record);
		report_uncounted();
		return;
	}
	struct record *place = place_for(table, key);
	if (place->serial)
		settle(place);
	else
		table->count++;
	*place = record;
	atomic_store_explicit(&records_mark, record.serial, memory_order_release);
}

struct record *records_find(enum kind kind, uint64_t key)
{
	struct record *record = tables[kind].count ? place_for(&tables[kind], key) : NULL;
	return record && record->serial ? record : NULL;
}

void records_drop(enum kind kind, struct record *record, uint64_t mark)
{
	struct table *table = &tables[kind];
	if (!record || record->serial > mark)
		return;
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

bool has_same_owner(const struct record *record, const void *other)
{
	return record != other && record->owner == ((const struct record *)other)->owner;
}

COLD struct record *records_search(enum kind kind, record_test *chosen, const void *how, struct record *from)
{
	const struct table *table = &tables[kind];
	for (from = from ?: table->places; table->count && from < table->places + table->capacity; from++)
		if (from->serial && chosen(from, how))
			return from;
	return NULL;
}

/* A later record may move into the place of one that has ended. */
COLD void records_sweep(enum kind kind, uint64_t mark, record_test *chosen, const void *how)
{
	for (struct record *record = NULL; (record = records_search(kind, chosen, how, record));)
		if (record->serial <= mark)
			records_drop(kind, record, mark);
		else
			record++;
}

/* The tables stay mapped: another thread may have been replacing one at the fork. */
void records_forget(void)
{
	memset(tables, 0, sizeof tables);
}
