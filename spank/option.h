#ifndef SHARDGUARD_OPTION_H
#define SHARDGUARD_OPTION_H

#include <stdbool.h>

#define OPTION_VALUES                                                                                        \
	"off, on, quiet, procs=N (1 to 65535) or layers=A+B (of env, python, driver and view, which needs " \
	"driver), or several with commas between them"
#define OPTION_LONGEST 127

bool option_is_valid(const char *value);
/* Whether it asks for the driver layer, which the site's line may lack. */
bool option_needs_ledger(const char *value);
/* Whether it may take the step's memory out of the ledger: it opts out, or drops the driver layer. */
bool option_leaves_ledger(const char *value);

#endif
