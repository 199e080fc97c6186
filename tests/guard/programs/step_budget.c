/* step_budget ORDINAL UUID_IN_HEX BYTES prints the step's budget on such a device, by guard/plan.c. */
#include <inttypes.h>
#include <stdlib.h>

#include "plan.c"

int main(int count, char **arguments)
{
	static struct plan plan;
	if (count != 4 || plan_parse(getenv("SHARDGUARD_PLAN"), &plan))
		return 1;
	struct device device = {.ordinal = atoi(arguments[1]), .memory = strtoull(arguments[3], NULL, 10)};
	for (int i = 0; i < UUID_SIZE; i++)
		sscanf(arguments[2] + 2 * i, "%2hhx", &device.uuid[i]);
	printf("%" PRIu64 "\n", plan_limits(&plan, &device, getenv("CUDA_VISIBLE_DEVICES")).step);
	return 0;
}
