/* Which plan and ledger in the environment are this process's. */
#ifndef GUARD_ENVIRONMENT_H
#define GUARD_ENVIRONMENT_H

struct step_variables {
	const char *plan, *ledger; /* NULL: unset */
};

struct step_variables step_variables(void);

#endif
