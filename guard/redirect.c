/* Replaces a loaded library's function for all who would reach it through the dynamic loader, without exporting
 * its name. An export would make a program's weak reference believe in a library that is not there, and would
 * lose to RTLD_DEEPBIND and to an earlier entry in LD_PRELOAD. No code is changed. */
#include <sys/auxv.h>
#include <sys/mman.h>

#include "base.h"

#if defined(__x86_64__)
enum { POINTER = R_X86_64_64, GOT_ENTRY = R_X86_64_GLOB_DAT, PLT_ENTRY = R_X86_64_JUMP_SLOT };
#else
enum { POINTER = R_AARCH64_ABS64, GOT_ENTRY = R_AARCH64_GLOB_DAT, PLT_ENTRY = R_AARCH64_JUMP_SLOT };
#endif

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

static struct tables tables_of(const struct dl_phdr_info *object)
{
	struct tables tables = {0};
	for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
		if (segment->p_type == PT_DYNAMIC)
			read_tables(object->dlpi_addr, (void *)(object->dlpi_addr + segment->p_vaddr), &tables);
	return tables;
}

bool is_inside(const struct dl_phdr_info *object, const void *address)
{
	for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
		if (segment->p_type == PT_LOAD &&
		    (uintptr_t)address - object->dlpi_addr - segment->p_vaddr < segment->p_memsz)
			return true;
	return false;
}

static int match_neighbour(struct dl_phdr_info *object, size_t size UNUSED, void *data)
{
	const void **wanted = data;
	struct tables tables = tables_of(object);
	return is_inside(object, wanted[0]) && find_symbol(&tables, wanted[1], 0);
}

bool is_beside(const void *address, const char *function)
{
	return NEXT(dl_iterate_phdr)(match_neighbour, (const void *[]){address, function});
}

/* The protection that the loader has left a page with. */
static int protection(const struct dl_phdr_info *object, uintptr_t page, uintptr_t page_end)
{
	int found = PROT_READ;
	for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum;
	     segment++) {
		uintptr_t start = object->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
		if (segment->p_type == PT_GNU_RELRO && start < page_end && page_end <= end)
			return PROT_READ;
		if (segment->p_type == PT_LOAD && start < page_end && page < end)
			found |= (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
	}
	return found;
}

/* Other threads may be reading the word, and running code on its page. The lock keeps out those that write. */
static bool overwrite(const struct dl_phdr_info *object, const void *word, uintptr_t value)
{
	uintptr_t size = getauxval(AT_PAGESZ), page = (uintptr_t)word & -size;
	int usual = protection(object, page, page + size);
	lock();
	bool is_writable = !mprotect((void *)page, size, usual | PROT_WRITE);
	if (is_writable)
		*(_Atomic uintptr_t *)word = value;
	mprotect((void *)page, size, usual);
	unlock();
	return is_writable;
}

/* Threads may do this together: one that finds the replacement in place leaves the original as it was stored. */
bool redirect_symbol(const struct dl_phdr_info *object, const char *name, void *replacement, void *_Atomic *original)
{
	struct tables tables = tables_of(object);
	for (uint32_t index = 0; (index = find_symbol(&tables, name, index));) { /* one for each version */
		const ElfW(Addr) *value = &tables.symbols[index].st_value;
		void *present = (void *)(object->dlpi_addr + *(const _Atomic uintptr_t *)value);
		if (present != replacement)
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

/* EARLY, since it reads other libraries' data. */
EARLY static int rebind(struct dl_phdr_info *object, size_t size UNUSED, void *data)
{
	const struct changes *changes = data;
	struct tables tables = tables_of(object);
	for (int list = 0; list < 2; list++) {
		for (size_t at = tables.relative[list]; at < tables.bytes[list] / sizeof(ElfW(Rela)); at++) {
			unsigned type = ELF64_R_TYPE(tables.relocations[list][at].r_info);
			void **slot = (void **)(object->dlpi_addr + tables.relocations[list][at].r_offset);
			void *bound = type == POINTER || type == GOT_ENTRY || type == PLT_ENTRY ? *slot : NULL;
			for (int i = 0; bound && changes->replacements[i]; i++)
				if (bound == changes->originals[i] && !((uintptr_t)slot % sizeof *slot))
					overwrite(object, slot, (uintptr_t)changes->replacements[i]);
		}
	}
	return 0;
}

void redirect_bindings(void *_Atomic const *originals, void *const *replacements)
{
	NEXT(dl_iterate_phdr)(rebind, &(struct changes){originals, replacements});
}
