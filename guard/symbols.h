/* Finds functions of the C library without linking to them. Their versions and homes differ between releases
 * of glibc, and one that is missing at start-up would stop every program in an older container. */
#ifndef GUARD_SYMBOLS_H
#define GUARD_SYMBOLS_H

#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))

/* For code that a sanitizer's runtime reaches through dlsym before it has started. It calls no libc either. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

typedef void *dlsym_fn(void *handle, const char *name);

/* The first definition in the objects that were loaded after this one, or NULL. */
void *next_definition(const char *name);
/* The dlsym that the program would have had without this library. */
dlsym_fn *next_dlsym(void);
bool dlsym_was_called(void);
/* dlopen, with lazy binding. */
void *open_library(const char *name, int mode);

#endif
