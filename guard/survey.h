/* A survey corrects the books by NVML's figure for each of the job's processes. That figure includes what no
 * allocation shows: contexts, loaded code and threads' stacks. No lock may be held. */
#ifndef GUARD_SURVEY_H
#define GUARD_SURVEY_H

#include "gpu.h"

/* `card` is the program's own handle, or NULL for the library's. It does nothing where NVML does not answer. */
void survey(struct gpu *gpu, nvmlDevice_t card);
/* Starts NVML if need be, and surveys. Says whether the next context can probably be measured. */
bool survey_before_context(struct gpu *gpu);
/* What the context that was just made takes, of which `reserved` is charged. 0 where NVML cannot tell. */
uint64_t survey_new_context(struct gpu *gpu, uint64_t reserved);

#endif
