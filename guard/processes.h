/* What /proc says about processes. */
#ifndef GUARD_PROCESSES_H
#define GUARD_PROCESSES_H

#include <stdbool.h>
#include <stdint.h>

/* A number for this process's PID namespace, or 0 where it cannot be told. */
uint32_t own_pid_namespace(void);
/* Whether the process maps a removed file whose path ends so. False too where its maps cannot be read. */
bool maps_removed_file(uint32_t pid, const char *path_end);

#endif
