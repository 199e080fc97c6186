/* Divides the job's time slice on a GPU among the job's contexts there.
 *
 * The kernel takes a context's slice only from the context's own process. So each process sets its own: when one of
 * its contexts begins or ends, and once a second as it calls the kernel or waits for the GPU. */
#include "kernel.h"

/* Microseconds, whatever the plan says. A switch costs about 200, and a neighbour waits for a whole slice. */
enum { SHORTEST_SLICE = 512, LONGEST_SLICE = 8192 };

static ioctl_fn *_Atomic slices_ioctl; /* NULL until the process has a context with a weight */
static _Atomic time_t renewed;

LOCKED static void count_contexts(struct gpu *gpu, int change)
{
	ledger_check(&gpu->contexts);
	ledger_publish(&gpu->contexts, gpu->contexts.held + change);
	renewed = 0;
}

static void end_slice(const struct holding *context)
{
	count_contexts(context->gpu, -1);
}

LOCKED static uint32_t due_slice(struct gpu *gpu)
{
	ledger_reap(&gpu->contexts);
	uint64_t count = plus(gpu->contexts.held, ledger_others(&gpu->contexts).job);
	uint64_t slice = least(gpu->limits.share->slice, LONGEST_SLICE) / count;
	return slice < SHORTEST_SLICE ? SHORTEST_SLICE : (uint32_t)slice;
}

static bool is_stale(const struct holding *context, const void *how UNUSED)
{
	return !context->gpu->is_renewing && context->slice != due_slice(context->gpu);
}

/* One thread at a time serves a GPU, so the latest slice arrives last. One that is refused is not sent again. */
LOCKED COLD static void renew(void)
{
	int error = errno;
	renewed = time(NULL);
	for (struct holding *context; (context = holdings_search(CONTEXTS, is_stale, NULL, NULL));) {
		struct gpu *gpu = context->gpu;
		struct call call = {.next = slices_ioctl, .fd = (int)context->owner};
		struct kernel_object group = {(uint32_t)(context->key >> 32), 0, (uint32_t)context->key};
		uint64_t slice = context->slice = due_slice(gpu);
		gpu->is_renewing = true;
		unlock();
		if (kernel_control(&call, group, CONTROL_TIME_SLICE, &slice, sizeof slice))
			gpu->accepted_slice = slice;
		lock();
		gpu->is_renewing = false;
	}
	errno = error;
}

void slices_renew(bool may_wait)
{
	if (LIKELY(!slices_ioctl) || renewed == time(NULL) || !(may_wait || try_lock()))
		return;
	if (may_wait)
		lock();
	renew();
	unlock();
}

/* libcuda sets the slice of one of a context's channel groups. Its call goes first and unchanged, so that a driver
 * which refuses another value leaves all as it was. An MPS client has no such group of its own. */
COLD void slice_was_set(const struct call *call, const struct kernel_control *request)
{
	const uint64_t *slice = request->parameters, key = OBJECT_KEY(request->client, request->handle);
	LOCK_FOR_SCOPE();
	const struct holding *group = holdings_find(OBJECTS, key);
	struct gpu *gpu = group ? group->gpu : NULL;
	if (gpu && gpu->limits.share->slice && request->size == sizeof *slice) {
		struct holding context = {.gpu = gpu, .end = end_slice, .owner = call->fd, .slice = (uint32_t)*slice};
		count_contexts(gpu, 1);
		holdings_add(CONTEXTS, key, context);
		gpu->accepted_slice = *slice;
		slices_ioctl = call->next;
	}
}
