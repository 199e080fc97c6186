#ifndef SHARDGUARD_OPTION_H
#define SHARDGUARD_OPTION_H

#include <stdbool.h>

#define OPTION_VALUES "off, on or procs=N (1 to 65535)"

bool option_is_valid(const char *value);

#endif
