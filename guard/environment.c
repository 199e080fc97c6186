/* MPICH's mpiexec starts a step on every node, and then overwrites each rank's variables with its own, which
 * are the first node's. Only names that mpiexec does not have survive. So a numbered step N also has
 * SHARDGUARD_PLAN_N and SHARDGUARD_LEDGER_N, and those of a later step than SHARDGUARD_PLAN's take its place. */
#include "environment.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plan.h"

#define PLAN_VARIABLE "SHARDGUARD_PLAN"
#define LEDGER_VARIABLE "SHARDGUARD_LEDGER"

struct step_variables step_variables(void)
{
	struct step_variables own = {getenv(PLAN_VARIABLE), getenv(LEDGER_VARIABLE)};
	if (!own.plan || !*own.plan)
		return own;
	int64_t latest = plan_step_number(own.plan);
	for (char **variable = environ; *variable; variable++) {
		if (strncmp(*variable, PLAN_VARIABLE "_", strlen(PLAN_VARIABLE "_")))
			continue;
		const char *suffix = *variable + strlen(PLAN_VARIABLE "_"), *equals = strchr(suffix, '=');
		int64_t step = equals && equals[1] ? step_number(suffix, (size_t)(equals - suffix)) : -1;
		if (step <= latest)
			continue;
		char ledger_variable[64];
		snprintf(ledger_variable, sizeof ledger_variable, LEDGER_VARIABLE "_%" PRId64, step);
		own = (struct step_variables){equals + 1, getenv(ledger_variable)};
		latest = step;
	}
	return own;
}
