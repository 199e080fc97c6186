#include "symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The list of loaded objects, as glibc and musl show it to debuggers. */
#pragma weak _r_debug
extern struct r_debug *_dl_debug_addr __attribute__((weak));

struct tables {
	const ElfW(Sym) *symbols;
	const char *strings;
	const uint32_t *gnu_hash, *sysv_hash;
};

EARLY static void read_tables(const struct link_map *object, struct tables *tables)
{
	tables->gnu_hash = tables->sysv_hash = NULL;
	tables->symbols = NULL;
	tables->strings = NULL;
	for (const ElfW(Dyn) *entry = object->l_ld; entry && entry->d_tag != DT_NULL; entry++) {
		/* glibc relocates most of these in place, and musl none. */
		uintptr_t value = entry->d_un.d_ptr;
		const void *address = (const void *)(value < object->l_addr ? value + object->l_addr : value);
		if (entry->d_tag == DT_SYMTAB)
			tables->symbols = address;
		else if (entry->d_tag == DT_STRTAB)
			tables->strings = address;
		else if (entry->d_tag == DT_GNU_HASH)
			tables->gnu_hash = address;
		else if (entry->d_tag == DT_HASH)
			tables->sysv_hash = address;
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

/* Both searches give an index into the symbols, or 0. */
EARLY static uint32_t search_gnu(const struct tables *tables, const char *name)
{
	uint32_t hash = 5381;
	for (const char *c = name; *c; c++)
		hash = hash * 33 + (unsigned char)*c;
	uint32_t count = tables->gnu_hash[0], first = tables->gnu_hash[1], filter_words = tables->gnu_hash[2];
	const uint32_t *buckets = tables->gnu_hash + 4 + filter_words * (sizeof(ElfW(Addr)) / sizeof *buckets);
	for (uint32_t index = count ? buckets[hash % count] : 0; index; index++) {
		if (defines(tables, index, name))
			return index;
		if (buckets[count + index - first] & 1)
			break;
	}
	return 0;
}

EARLY static uint32_t search_sysv(const struct tables *tables, const char *name)
{
	for (uint32_t index = 1; index < tables->sysv_hash[1]; index++)
		if (defines(tables, index, name))
			return index;
	return 0;
}

EARLY void *next_definition(const char *name)
{
	const struct r_debug *debug = &_r_debug ? &_r_debug : &_dl_debug_addr ? _dl_debug_addr : NULL;
	const struct link_map *object = debug ? debug->r_map : NULL;
	while (object && object->l_ld != _DYNAMIC)
		object = object->l_next;
	while (object && (object = object->l_next)) {
		struct tables tables;
		read_tables(object, &tables);
		if (!tables.symbols || !tables.strings || !(tables.gnu_hash || tables.sysv_hash))
			continue;
		uint32_t index = tables.gnu_hash ? search_gnu(&tables, name) : search_sysv(&tables, name);
		if (index)
			return (void *)(object->l_addr + tables.symbols[index].st_value);
	}
	return NULL;
}

/* Before glibc 2.34, a program need not have loaded libdl. */
EARLY static void *find_nothing(void *handle __attribute__((unused)), const char *name __attribute__((unused)))
{
	return NULL;
}

/* Not an atomic, which clang's ThreadSanitizer instruments regardless. Every thread stores the same value. */
static dlsym_fn *volatile known_dlsym;

EARLY bool dlsym_was_called(void)
{
	return known_dlsym;
}

EARLY dlsym_fn *next_dlsym(void)
{
	dlsym_fn *found = known_dlsym;
	if (!found && (found = next_definition("dlsym")))
		known_dlsym = found;
	return found ? found : find_nothing;
}

void *open_library(const char *name, int mode)
{
	void *(*load)(const char *, int) = next_dlsym()(RTLD_DEFAULT, "dlopen");
	return load ? load(name, RTLD_LAZY | mode) : NULL;
}
