/* Finds functions of the C library without linking to them. Their versions and homes differ between releases
 * of glibc, and one that is missing at start-up would stop every program in an older container. */
#include "base.h"

/* The list of loaded objects, as musl shows it to debuggers. */
extern struct r_debug *_dl_debug_addr __attribute__((weak));

enum { OLD_VERSION = 0x8000 };

EARLY uintptr_t dynamic_number(const struct link_map *object, int tag)
{
	for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++)
		if (entry->d_tag == tag)
			return entry->d_un.d_val;
	return 0;
}

/* glibc relocates most of these in place, and musl none. */
EARLY const void *dynamic_table(const struct link_map *object, int tag)
{
	uintptr_t address = dynamic_number(object, tag);
	return (const void *)(address && address < object->l_addr ? address + object->l_addr : address);
}

/* The indexes of the symbols that may have this name: its chain in the GNU hash table, or else all of them. */
EARLY static void find_candidates(const struct link_map *object, const char *name, uint32_t *first, uint32_t *end)
{
	const uint32_t *table = dynamic_table(object, DT_GNU_HASH);
	if (!table) {
		table = dynamic_table(object, DT_HASH);
		*first = 1, *end = table ? table[1] : 0;
		return;
	}
	uint32_t hash = 5381, count = table[0], unhashed = table[1], filter_words = table[2];
	for (const char *c = name; *c; c++)
		hash = hash * 33 + (unsigned char)*c;
	const uint32_t *buckets = table + 4 + filter_words * (sizeof(ElfW(Addr)) / sizeof *buckets);
	*first = *end = count ? buckets[hash % count] : 0;
	for (bool is_last = !*first; !is_last; ++*end)
		is_last = buckets[count + *end - unhashed] & 1;
}

EARLY const ElfW(Sym) *find_symbol(const struct link_map *object, const char *name, const ElfW(Sym) *after)
{
	const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
	const char *strings = dynamic_table(object, DT_STRTAB);
	uint32_t first, end;
	find_candidates(object, name, &first, &end);
	for (size_t i = after ? after - symbols + 1 : first; symbols && strings && i < end; i++) {
		const char *own = strings + symbols[i].st_name, *wanted = name;
		while (*own && *own == *wanted)
			own++, wanted++;
		if (*own == *wanted && symbols[i].st_shndx != SHN_UNDEF &&
		    ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC)
			return &symbols[i];
	}
	return NULL;
}

EARLY static const struct link_map *first_object(void)
{
	const struct r_debug *debug = &_r_debug ? &_r_debug : &_dl_debug_addr ? _dl_debug_addr : NULL;
	return debug ? debug->r_map : NULL;
}

EARLY const struct link_map *own_object(void)
{
	const struct link_map *object = first_object();
	while (object && object->l_ld != _DYNAMIC)
		object = object->l_next;
	return object;
}

/* Of several versions it takes the default one, which new programs are linked to. */
EARLY static void *definition_from(const struct link_map *object, const char *name)
{
	for (; object; object = object->l_next)
		for (const ElfW(Sym) *symbol = NULL; (symbol = find_symbol(object, name, symbol));) {
			const ElfW(Sym) *symbols = dynamic_table(object, DT_SYMTAB);
			const uint16_t *versions = dynamic_table(object, DT_VERSYM);
			if (!versions || !(versions[symbol - symbols] & OLD_VERSION))
				return (void *)(object->l_addr + symbol->st_value);
		}
	return NULL;
}

EARLY void *next_definition(const char *name)
{
	return own_object() ? definition_from(own_object()->l_next, name) : NULL;
}

bool is_wrapped(const char *name)
{
	int definitions = 0;
	for (const struct link_map *object = own_object(); object && (object = object->l_next);)
		definitions += find_symbol(object, name, NULL) != NULL;
	return definitions > 1;
}

void *any_definition(const char *name)
{
	return definition_from(first_object(), name);
}

/* Before glibc 2.34, a program need not have loaded libdl. */
EARLY static void *find_nothing(void)
{
	return NULL;
}

/* Not atomics, which clang's ThreadSanitizer instruments regardless. Every thread stores the same value. */
void *volatile next_functions[NEXT_COUNT];

EARLY COLD void *find_next(enum next function, const char *name)
{
	return (next_functions[function] = next_definition(name)) ?: (void *)find_nothing;
}
