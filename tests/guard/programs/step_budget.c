/* step_budget INDEX UUID BYTES prints the step's budget on such a device, by guard/plan.c. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "plan.c"

int main(int count, char **arguments)
{
	static struct plan plan;
	if (count != 4 || plan_parse(getenv("SHARDGUARD_PLAN"), &plan))
		return 1;
	struct device device = {
		.index = atoi(arguments[1]), .count = MAX_GPUS, .memory = strtoull(arguments[3], NULL, 10)};
	uuid_parse(arguments[2], device.uuid);
	printf("%" PRIu64 "\n", plan_limits(&plan, &device).step);
	return 0;
}
