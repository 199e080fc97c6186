/* libFuzzer over what the driver layer reads: the plan, a UUID and the ledger. An input is
 * those three, with a zero byte between them. `make test SUITE=fuzz FUZZERS=plans` runs it. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "accounts.h"

/* Copied, so that reading past its end is seen. */
static char *take_text(const uint8_t **data, size_t *size)
{
	char *text = strndup((const char *)*data, *size);
	size_t taken = strlen(text) + (strlen(text) < *size);
	*data += taken;
	*size -= taken;
	return text;
}

static void read_plan(const char *text, const char *name)
{
	static struct plan plan;
	struct device device = {.memory = 16ull << 30};
	assert((size_t)uuid_parse(name, device.uuid) <= strlen(name));
	const char *fault = plan_parse(text, &plan);
	assert(plan_number(text, "step=", -1) >= -1);
	for (; !fault && device.count < 4; device.index = device.count++) {
		struct limits limits = plan_limits(&plan, &device);
		assert(plan.count <= MAX_GPUS && limits.share >= plan.shares && limits.share < plan.shares + plan.count);
		assert(limits.reserve <= limits.step / 2);
		assert(limits.step <= limits.job && (limits.job <= device.memory || limits.job <= limits.share->memory));
	}
}

/* Whatever is in the file, nobody holds a lock on it: a process must get a place, and find itself alone. */
static void read_ledger(const uint8_t *content, size_t size)
{
	char name[] = "/dev/shm/plan_fuzzer-XXXXXX";
	int fd = mkstemp(name);
	assert(fd >= 0 && write(fd, content, size) == (ssize_t)size);
	ledger_path = name;
	struct ledger_entry entry = {.gpu = 1, .step = 2, .held = 3};
	ledger_check(&entry);
	assert(entry.ledger);
	ledger_publish(&entry, 5);
	ledger_reap(&entry);
	assert(entry.held == 5 && ledger_others(&entry).job == 0 && ledger_others(&entry).step == 0);
	assert(ledger_holders(&entry, false).count == 1);
	munmap(entry.ledger, 1 << 17);
	close(fd);
	unlink(name);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = take_text(&data, &size), *name = take_text(&data, &size);
	read_plan(text, name);
	if (size)
		read_ledger(data, size);
	free(text);
	free(name);
	return 0;
}
