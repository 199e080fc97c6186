/* Hash tables with linear probing. Their memory is mapped, because a program's malloc may itself call CUDA. */
#include "accounts.h"

enum { FIRST_CAPACITY = 256 };

static struct table {
	struct holding *places;
	size_t capacity, count; /* the capacity is a power of two */
} tables[KINDS];

_Atomic uint64_t holdings_mark;

static size_t home(const struct table *table, uint64_t key)
{
	return key * 0x9e3779b97f4a7c15u >> (64 - __builtin_ctzl(table->capacity));
}

/* The key's holding, or the vacant place where it would go. */
static struct holding *place_for(const struct table *table, uint64_t key)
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

static void settle(const struct holding *holding)
{
	if (holding->end)
		holding->end(holding);
	else if (holding->bytes)
		budget_exchange(holding->gpu, holding->bytes, 0);
}

void holdings_add(enum kind kind, uint64_t key, struct holding holding)
{
	struct table *table = &tables[kind];
	holding.key = key;
	holding.serial = holdings_mark + 1;
	if (table->count >= table->capacity / 2 && !grow(table)) {
		settle(&holding);
		report_uncounted();
		return;
	}
	struct holding *place = place_for(table, key);
	if (place->serial)
		settle(place);
	else
		table->count++;
	*place = holding;
	atomic_store_explicit(&holdings_mark, holding.serial, memory_order_release);
}

struct holding *holdings_find(enum kind kind, uint64_t key)
{
	struct holding *holding = tables[kind].count ? place_for(&tables[kind], key) : NULL;
	return holding && holding->serial ? holding : NULL;
}

void holdings_drop(enum kind kind, struct holding *holding, uint64_t mark)
{
	struct table *table = &tables[kind];
	if (!holding || holding->serial > mark)
		return;
	settle(holding);
	size_t mask = table->capacity - 1, hole = (size_t)(holding - table->places);
	for (size_t i = (hole + 1) & mask; table->places[i].serial; i = (i + 1) & mask) {
		if (((i - home(table, table->places[i].key)) & mask) >= ((i - hole) & mask)) {
			table->places[hole] = table->places[i];
			hole = i;
		}
	}
	table->places[hole].serial = 0;
	table->count--;
}

bool has_same_owner(const struct holding *holding, const void *other)
{
	return holding != other && holding->owner == ((const struct holding *)other)->owner;
}

COLD struct holding *holdings_search(enum kind kind, holding_test *chosen, const void *how, struct holding *from)
{
	const struct table *table = &tables[kind];
	for (from = from ?: table->places; table->count && from < table->places + table->capacity; from++)
		if (from->serial && chosen(from, how))
			return from;
	return NULL;
}

/* A later holding may move into the place of one that has ended. */
COLD void holdings_sweep(enum kind kind, uint64_t mark, holding_test *chosen, const void *how)
{
	for (struct holding *holding = NULL; (holding = holdings_search(kind, chosen, how, holding));)
		if (holding->serial <= mark)
			holdings_drop(kind, holding, mark);
		else
			holding++;
}

/* The tables stay mapped: another thread may have been replacing one at the fork. */
void holdings_forget(void)
{
	memset(tables, 0, sizeof tables);
}
