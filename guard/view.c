/* The sizes that programs read. Under `view`, each of the step's GPUs has the size of the step's budget.
 * As on a real card, CUDA's total is less than NVML's: by the reserve. */
#include "kernel.h"

__thread uint64_t last_free;

uint64_t visible_total(const struct gpu *gpu, uint64_t total)
{
	return plan.view ? least(gpu->limits.step - gpu->limits.reserve, total) : total;
}

/* What is free can be had in one piece. */
uint64_t visible_free(struct gpu *gpu, uint64_t free_on_card)
{
	return last_free = least(free_on_card, budget_left(gpu, free_on_card) / GPU_PAGE * GPU_PAGE);
}

static void lower(struct gpu *gpu, struct kernel_figure *figure)
{
	uint64_t bytes = (uint64_t)figure->value << 10;
	if (figure->index == FIGURE_FREE)
		figure->value = (uint32_t)(visible_free(gpu, bytes) >> 10);
	else if (figure->index == FIGURE_RAM || figure->index == FIGURE_TOTAL_RAM)
		figure->value = (uint32_t)(least(gpu->limits.step, bytes) >> 10);
	else if (figure->index == FIGURE_HEAP || figure->index == FIGURE_MAPPABLE || figure->index == FIGURE_USABLE)
		figure->value = (uint32_t)(visible_total(gpu, bytes) >> 10);
}

void lower_figures(const struct call *call, const struct kernel_control *request)
{
	bool is_first = request->command == CONTROL_FIGURES, is_second = request->command == CONTROL_FIGURES_V2;
	if (!plan.view || !(is_first || is_second) || request->size < sizeof(struct kernel_figures))
		return;
	struct holding device = copy_of_device(request->client, request->handle);
	if (!device.serial) { /* a child goes on using its parent's NVML */
		open_subdevice(call, (struct kernel_object){request->client, request->handle, request->handle});
		device = copy_of_device(request->client, request->handle);
	}
	/* NVML also opens the cards of other jobs. A GPU with unified memory reports sizes of 0. */
	if (!device.gpu || !device.gpu->limits.is_named || device.gpu->device.is_unified)
		return;
	uint32_t *count = request->parameters, room = is_first ? *count : request->size / sizeof(struct kernel_figure);
	struct kernel_figure *list = is_first ? ((struct kernel_figures *)count)->list : (void *)(count + 1);
	for (uint32_t i = 0; i < *count && i < room; i++)
		lower(device.gpu, &list[i]);
}
