/* libFuzzer over what the driver layer reads: the plan, CUDA_VISIBLE_DEVICES and the ledger. An input is
 * those three, with a zero byte between them. `make fuzz FUZZERS=plans` runs it. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ledger.h"
#include "plan.h"

/* Copied, so that reading past its end is seen. */
static char *take_text(const uint8_t **data, size_t *size)
{
	char *text = strndup((const char *)*data, *size);
	size_t taken = strlen(text) + (strlen(text) < *size);
	*data += taken;
	*size -= taken;
	return text;
}

static void read_plan(const char *text, const char *visible)
{
	static struct plan plan;
	unsigned char uuid[UUID_SIZE];
	assert(!uuid_parse(visible, uuid) || strlen(visible) >= 4 + 2 * UUID_SIZE);
	assert(plan_step_number(text) >= -1 && plan_step_number(text) <= UINT32_MAX);
	if (plan_parse(text, &plan))
		return;
	assert(plan.count > 0 && plan.count <= MAX_GPUS);
	for (int ordinal = 0; ordinal < 3; ordinal++) {
		struct device device = {ordinal, {0x8f, 0x6e, (unsigned char)ordinal}, 16ull << 30};
		struct limits limits = plan_limits(&plan, &device, *visible ? visible : NULL);
		assert(limits.share >= plan.shares && limits.share < plan.shares + plan.count);
		assert(limits.step <= limits.job && (limits.job <= device.memory || limits.job <= limits.share->memory));
		assert(limits.context <= plan.headroom && limits.context <= limits.step / limits.share->procs / 2);
		const struct share *share = plan_share_of_card(&plan, &device, ordinal + 1);
		assert(!share || (share >= plan.shares && share < plan.shares + plan.count));
	}
}

/* Whatever is in the file, nobody holds a lock on it: a process must get a place, and find itself alone. */
static void read_ledger(const uint8_t *content, size_t size)
{
	char name[] = "/dev/shm/plan_fuzzer-XXXXXX";
	int fd = mkstemp(name);
	assert(fd >= 0 && write(fd, content, size) == (ssize_t)size);
	ledger_locate(name);
	struct ledger_entry entry = {.gpu = 1, .step = 2, .held = 3};
	ledger_check(&entry);
	assert(entry.ledger);
	ledger_publish(&entry, 5);
	ledger_reap(&entry);
	assert(entry.held == 5 && ledger_others(&entry).job == 0 && ledger_others(&entry).step == 0);
	assert(!ledger_contexts(&entry).smallest && !ledger_contexts(&entry).guessing);
	munmap(entry.ledger, 1 << 17);
	close(fd);
	unlink(name);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = take_text(&data, &size), *visible = take_text(&data, &size);
	read_plan(text, visible);
	if (size)
		read_ledger(data, size);
	free(text);
	free(visible);
	return 0;
}
