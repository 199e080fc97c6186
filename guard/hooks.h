#ifndef GUARD_HOOKS_H
#define GUARD_HOOKS_H

#include <stdbool.h>

bool has_plan(void);
/* Whether there is a plan, and it has `view`. */
bool viewing(void);
/* The index of the hook for this symbol, or -1. */
int hook_named(const char *symbol);
/* dlsym, for a symbol that has a hook. */
void *look_up_hooked(void *handle, const char *symbol);

#endif
