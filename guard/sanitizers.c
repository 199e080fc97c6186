/* AddressSanitizer's shared runtime stops a program unless it is the first library, and this one comes before it. */
#include "base.h"

extern void __asan_init(void) __attribute__((weak));

typedef int object_visitor(struct dl_phdr_info *object, size_t size, void *data);

struct object_walk {
	object_visitor *visitor;
	void *data;
};

/* This turns the check off, unless the program defines the function too. */
EXPORT EARLY const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

EARLY static int visit_other_object(struct dl_phdr_info *object, size_t size, void *data)
{
	const struct object_walk *walk = data;
	for (int i = 0; i < object->dlpi_phnum; i++)
		if (object->dlpi_addr + object->dlpi_phdr[i].p_vaddr == (ElfW(Addr))_DYNAMIC)
			return 0;
	return walk->visitor(object, size, walk->data);
}

/* For a program that does. The runtime makes its check with dl_iterate_phdr, before its first dlsym. Until
 * then, and only in a sanitized program, the walk leaves this library out. */
EXPORT EARLY int dl_iterate_phdr(object_visitor *visitor, void *data)
{
	struct object_walk walk = {visitor, data};
	bool hides = __asan_init && !next_functions[NEXT_dlsym];
	return NEXT(dl_iterate_phdr)(hides ? visit_other_object : visitor, hides ? &walk : data);
}
