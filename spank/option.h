#ifndef SHARDGUARD_OPTION_H
#define SHARDGUARD_OPTION_H

#include <stdbool.h>

#define OPTION_VALUES                                                                                        \
	"off, on, quiet, procs=N (1 to 65535) or layers=A+B (of env, python, driver and view, which needs " \
	"driver), grow or grow=SIZE (such as 20G), or several with commas between them"
#define OPTION_LONGEST 127

bool option_is_valid(const char *value);

#endif
