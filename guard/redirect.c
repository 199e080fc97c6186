/* Replaces a loaded library's function for all who would reach it through the dynamic loader, without exporting
 * its name. An export would make a program's weak reference believe in a library that is not there, and would
 * lose to RTLD_DEEPBIND and to an earlier entry in LD_PRELOAD. No code is changed. */
#include <sys/auxv.h>

#include "base.h"

/* `wanted` has only a name, until it is found. */
static int match_name(struct dl_phdr_info *object, size_t size UNUSED, void *data)
{
	struct dl_phdr_info *wanted = data;
	const char *path = object->dlpi_name ?: "", *slash = strrchr(path, '/');
	if (strncmp(slash ? slash + 1 : path, wanted->dlpi_name, strlen(wanted->dlpi_name)))
		return false;
	memcpy(wanted, object, offsetof(struct dl_phdr_info, dlpi_adds));
	return true;
}

bool find_object(const char *name, struct dl_phdr_info *object)
{
	object->dlpi_name = name;
	return NEXT(dl_iterate_phdr)(match_name, object);
}

/* The object in the form that symbols.c reads. */
static struct link_map map_of(const struct dl_phdr_info *object)
{
	struct link_map map = {.l_addr = object->dlpi_addr};
	for (int i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_phdr[i].p_type == PT_DYNAMIC)
			map.l_ld = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
	return map;
}

int protection(const struct dl_phdr_info *object, uintptr_t address, size_t size)
{
	int found = PROT_NONE;
	for (int i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
		uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
		if (segment->p_type == PT_GNU_RELRO && start < address + size && address + size <= end)
			return PROT_READ;
		if (segment->p_type == PT_LOAD && start < address + size && address < end)
			found |= PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
				 (segment->p_flags & PF_X ? PROT_EXEC : 0);
	}
	return found;
}

static int match_neighbour(struct dl_phdr_info *object, size_t size UNUSED, void *data)
{
	const void **wanted = data;
	struct link_map map = map_of(object);
	return protection(object, (uintptr_t)wanted[0], 1) && find_symbol(&map, wanted[1], NULL);
}

bool is_beside(const void *address, const char *function)
{
	return NEXT(dl_iterate_phdr)(match_neighbour, (const void *[]){address, function});
}

/* Other threads may be reading the word, and running code on its page. The lock keeps out those that write. */
static bool overwrite(const struct dl_phdr_info *object, const void *word, uintptr_t value)
{
	uintptr_t size = getauxval(AT_PAGESZ), page = (uintptr_t)word & -size;
	int usual = protection(object, page, size);
	LOCK_FOR_SCOPE();
	if (mprotect((void *)page, size, usual | PROT_WRITE))
		return false;
	*(_Atomic uintptr_t *)word = value;
	mprotect((void *)page, size, usual);
	return true;
}

/* Threads may do this together: one that finds the replacement in place leaves the original as it was stored. */
bool redirect_symbol(const struct dl_phdr_info *object, const char *name, void *replacement, void *_Atomic *original)
{
	struct link_map map = map_of(object);
	for (const ElfW(Sym) *symbol = NULL; (symbol = find_symbol(&map, name, symbol));) { /* one for each version */
		const ElfW(Addr) *value = &symbol->st_value;
		void *present = (void *)(object->dlpi_addr + *(const _Atomic uintptr_t *)value);
		if (original && present != replacement)
			*original = present;
		if (replacement && !overwrite(object, value, (uintptr_t)replacement - object->dlpi_addr))
			return false;
	}
	return true;
}

struct changes {
	void *_Atomic const *originals;
	void *const *replacements;
};

/* A binding is a word that a relocation has set to a symbol's address. The relocations of data come first, less the
 * many that name no symbol, and then those of the PLT. EARLY, since it reads other libraries' data. */
EARLY static int rebind(struct dl_phdr_info *object, size_t size UNUSED, void *data)
{
	const struct changes *changes = data;
	struct link_map map = map_of(object);
	for (int is_plt = 0; is_plt < 2; is_plt++) {
		const ElfW(Rela) *list = dynamic_table(&map, is_plt ? DT_JMPREL : DT_RELA);
		size_t count = dynamic_number(&map, is_plt ? DT_PLTRELSZ : DT_RELASZ) / sizeof *list;
		for (size_t at = is_plt ? 0 : dynamic_number(&map, DT_RELACOUNT); at < count; at++) {
			void **slot = (void **)(object->dlpi_addr + list[at].r_offset);
			void *bound = ELF64_R_SYM(list[at].r_info) && !((uintptr_t)slot % sizeof *slot) ? *slot : NULL;
			for (int i = 0; bound && changes->replacements[i]; i++)
				if (bound == changes->originals[i])
					overwrite(object, slot, (uintptr_t)changes->replacements[i]);
		}
	}
	return 0;
}

void redirect_bindings(void *_Atomic const *originals, void *const *replacements)
{
	NEXT(dl_iterate_phdr)(rebind, &(struct changes){originals, replacements});
}
