/* Finds functions of the C library without linking to them. Their versions and homes differ between releases
 * of glibc, and one that is missing at start-up would stop every program in an older container. */
#include "base.h"

/* The list of loaded objects, as musl shows it to debuggers. */
extern struct r_debug *_dl_debug_addr __attribute__((weak));

enum { OLD_VERSION = 0x8000 };

EARLY void read_tables(ElfW(Addr) base, const ElfW(Dyn) *dynamic, struct tables *tables)
{
	for (size_t i = 0; i < sizeof *tables; i++) /* not by memset */
		((volatile char *)tables)[i] = 0;
	for (const ElfW(Dyn) *entry = dynamic; entry && entry->d_tag != DT_NULL; entry++) {
		/* glibc relocates most of these in place, and musl none. */
		uintptr_t value = entry->d_un.d_ptr;
		const void *address = (const void *)(value < base ? value + base : value);
		ElfW(Sxword) tag = entry->d_tag;
		if (tag == DT_SYMTAB)
			tables->symbols = address;
		else if (tag == DT_STRTAB)
			tables->strings = address;
		else if (tag == DT_VERSYM)
			tables->versions = address;
		else if (tag == DT_GNU_HASH)
			tables->gnu_hash = address;
		else if (tag == DT_HASH)
			tables->sysv_hash = address;
		else if (tag == DT_RELA || tag == DT_JMPREL)
			tables->relocations[tag == DT_JMPREL] = address;
		else if (tag == DT_RELASZ || tag == DT_PLTRELSZ)
			tables->bytes[tag == DT_PLTRELSZ] = value;
		else if (tag == DT_RELACOUNT)
			tables->relative[0] = value;
	}
}

EARLY static bool defines(const struct tables *tables, uint32_t index, const char *name)
{
	const ElfW(Sym) *symbol = &tables->symbols[index];
	const char *own = tables->strings + symbol->st_name;
	while (*own && *own == *name)
		own++, name++;
	return *own == *name && symbol->st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbol->st_info) == STT_FUNC;
}

EARLY static uint32_t search_gnu(const struct tables *tables, const char *name, uint32_t after)
{
	uint32_t hash = 5381;
	for (const char *c = name; *c; c++)
		hash = hash * 33 + (unsigned char)*c;
	uint32_t count = tables->gnu_hash[0], first = tables->gnu_hash[1], filter_words = tables->gnu_hash[2];
	const uint32_t *buckets = tables->gnu_hash + 4 + filter_words * (sizeof(ElfW(Addr)) / sizeof *buckets);
	for (uint32_t index = count ? buckets[hash % count] : 0; index; index++) {
		if (index > after && defines(tables, index, name))
			return index;
		if (buckets[count + index - first] & 1)
			break;
	}
	return 0;
}

EARLY uint32_t find_symbol(const struct tables *tables, const char *name, uint32_t after)
{
	if (!tables->symbols || !tables->strings)
		return 0;
	if (tables->gnu_hash)
		return search_gnu(tables, name, after);
	for (uint32_t index = after + 1; tables->sysv_hash && index < tables->sysv_hash[1]; index++)
		if (defines(tables, index, name))
			return index;
	return 0;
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
	for (; object; object = object->l_next) {
		struct tables tables;
		read_tables(object->l_addr, object->l_ld, &tables);
		for (uint32_t index = 0; (index = find_symbol(&tables, name, index));)
			if (!tables.versions || !(tables.versions[index] & OLD_VERSION))
				return (void *)(object->l_addr + tables.symbols[index].st_value);
	}
	return NULL;
}

EARLY void *next_definition(const char *name)
{
	return own_object() ? definition_from(own_object()->l_next, name) : NULL;
}

bool is_wrapped(const char *name)
{
	const struct link_map *object = own_object();
	void *first = next_definition(name), *later = first;
	while (object && later == first)
		later = definition_from(object = object->l_next, name);
	return later && later != first;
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
