#include "plan.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "sizes.h"

#define SPACES " \t\n\v\f\r"

enum { LONGEST_COUNT = 19, UUID_DIGITS = 2 * UUID_SIZE };

struct span {
	const char *start;
	size_t length;
};

/* FNV-1a */
uint64_t digest(const void *bytes, size_t length)
{
	uint64_t hash = 0xcbf29ce484222325u;
	for (size_t i = 0; i < length; i++)
		hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3u;
	return hash;
}

static bool is(struct span span, const char *text)
{
	return span.length == strlen(text) && !memcmp(span.start, text, span.length);
}

/* Takes what stands before the separator, and the separator, off the front of `rest`. */
static struct span cut(struct span *rest, char separator)
{
	const char *end = memchr(rest->start, separator, rest->length);
	struct span front = {rest->start, end ? (size_t)(end - rest->start) : rest->length};
	size_t taken = front.length + (end != NULL);
	*rest = (struct span){rest->start + taken, rest->length - taken};
	return front;
}

static bool read_count(struct span digits, uint64_t *count)
{
	*count = 0;
	if (!digits.length || digits.length > LONGEST_COUNT)
		return false;
	for (size_t i = 0; i < digits.length; i++) {
		if (digits.start[i] < '0' || digits.start[i] > '9')
			return false;
		*count = *count * 10 + (uint64_t)(digits.start[i] - '0');
	}
	return true;
}

/* One that is too long for any GPU's names none. */
static void read_name(struct span text, char name[NAME_SIZE])
{
	size_t length = text.length < NAME_SIZE ? text.length : 0;
	memcpy(name, text.start, length);
	name[length] = '\0';
}

static const char *read_share(struct span fields, struct share *share)
{
	read_name(cut(&fields, ','), share->id);
	read_name(cut(&fields, ','), share->uuid);
	uint64_t *counts[] = {&share->memory, &share->total, &share->job, &share->step, &share->procs};
	for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
		if (!read_count(cut(&fields, ','), counts[i]))
			return "a gpu= is not ID,UUID,MEMORY,TOTAL,JOB,STEP,PROCS";
	if (!share->job || !share->step || !share->procs || share->job > share->total || share->step > share->total)
		return "a gpu= has impossible counts";
	return NULL;
}

/* Takes the next KEY=VALUE off the front of `text`. */
static bool next_word(const char **text, struct span *key, struct span *value)
{
	*text += strspn(*text, SPACES);
	*value = (struct span){*text, strcspn(*text, SPACES)};
	bool found = value->length;
	*text += value->length;
	*key = cut(value, '=');
	return found;
}

int64_t step_number(const char *name, size_t length)
{
	uint64_t number;
	return read_count((struct span){name, length}, &number) && number <= UINT32_MAX ? (int64_t)number : -1;
}

int64_t plan_step_number(const char *text)
{
	int64_t number = -1;
	for (struct span key, value; next_word(&text, &key, &value);)
		if (is(key, "step"))
			number = step_number(value.start, value.length);
	return number;
}

const char *plan_parse(const char *text, struct plan *plan)
{
	struct span headroom = {"0", 1};
	plan->count = 0;
	plan->view = false;
	*plan->gres = '\0';
	plan->step = digest("", 0);
	for (struct span key, value; next_word(&text, &key, &value);) {
		if (is(key, "step")) {
			plan->step = digest(value.start, value.length);
		} else if (is(key, "headroom")) {
			headroom = value;
		} else if (is(key, "view")) {
			plan->view = is(value, "1");
		} else if (is(key, "gres") && !strncmp(value.start, "shard", strlen("shard"))) {
			read_name(value, plan->gres);
		} else if (is(key, "gpu")) {
			const char *fault = plan->count == MAX_GPUS ? "it names more than 64 GPUs"
								    : read_share(value, &plan->shares[plan->count++]);
			if (fault)
				return fault;
		}
	}
	if (!read_count(headroom, &plan->headroom))
		return "headroom= is not a count of bytes";
	return plan->count ? NULL : "it names no GPU";
}

/* Reads "GPU-" or "MIG-" and a UUID, which CUDA allows to be cut short. Gives how many digits it has, or 0. */
static int read_uuid(const char *name, unsigned char digits[UUID_DIGITS])
{
	static const char hex[] = "0123456789abcdef0123456789ABCDEF";
	if (strncmp(name, "GPU-", 4) && strncmp(name, "MIG-", 4))
		return 0;
	int count = 0;
	for (name += 4; *name; name++) {
		const char *digit = strchr(hex, *name);
		if (digit && count < UUID_DIGITS)
			digits[count++] = (unsigned char)((digit - hex) % 16);
		else if (*name != '-')
			return 0;
	}
	return count;
}

bool uuid_parse(const char *name, unsigned char uuid[UUID_SIZE])
{
	unsigned char digits[UUID_DIGITS];
	if (read_uuid(name, digits) != UUID_DIGITS)
		return false;
	for (int i = 0; i < UUID_SIZE; i++)
		uuid[i] = (unsigned char)(digits[2 * i] << 4 | digits[2 * i + 1]);
	return true;
}

/* Whether the share's uuid, or else its id, is this UUID or its beginning. */
static bool spells(const struct share *share, const unsigned char uuid[UUID_SIZE])
{
	unsigned char digits[UUID_DIGITS];
	int count = read_uuid(*share->uuid ? share->uuid : share->id, digits);
	for (int i = 0; i < count; i++)
		if (digits[i] != ((i % 2 ? uuid[i / 2] : uuid[i / 2] >> 4) & 15))
			return false;
	return count > 0;
}

static struct span entry_at(const char *list, int ordinal)
{
	struct span rest = {list, strlen(list)}, entry = cut(&rest, ',');
	while (ordinal-- > 0)
		entry = cut(&rest, ',');
	while (entry.length && entry.start[0] == ' ')
		entry = (struct span){entry.start + 1, entry.length - 1};
	while (entry.length && entry.start[entry.length - 1] == ' ')
		entry.length--;
	return entry;
}

/* Whether an entry of CUDA_VISIBLE_DEVICES is the share's id, or the beginning of its UUID. */
static bool names(struct span entry, const struct share *share)
{
	bool is_uuid = memchr(entry.start, '-', entry.length);
	return entry.length && (is(entry, share->id) || (is_uuid && !strncmp(share->uuid, entry.start, entry.length)));
}

/* tests/cases/device_matching.json states the rules, which the Python hook follows too. */
static const struct share *match(const struct plan *plan, const struct device *device, const char *visible)
{
	if (plan->count == 1)
		return plan->shares;
	char number[16];
	snprintf(number, sizeof number, "%d", device->ordinal);
	struct span entry = visible ? entry_at(visible, device->ordinal) : entry_at(number, 0);
	const struct share *by_uuid = NULL, *by_entry = NULL;
	for (const struct share *share = plan->shares; share < plan->shares + plan->count; share++) {
		bool spelt = spells(share, device->uuid), named = names(entry, share);
		if (spelt && named)
			return share;
		if (spelt && !by_uuid)
			by_uuid = share;
		if (named && !by_entry && strncmp(share->uuid, "GPU-", 4))
			by_entry = share;
	}
	return by_uuid ? by_uuid : by_entry;
}

/* Without a UUID, a share's id is the card's index: under ConstrainDevices, Slurm and NVML both count only the
 * step's cards. Where NVML shows as many cards as the plan has, and the ids are others, their order counts. */
const struct share *plan_share_of_card(const struct plan *plan, const struct device *card, int count)
{
	const struct share *by_index = NULL;
	bool by_order = count == plan->count;
	for (const struct share *share = plan->shares; share < plan->shares + plan->count; share++) {
		if (spells(share, card->uuid))
			return share;
		uint64_t index;
		if (!read_count((struct span){share->id, strlen(share->id)}, &index))
			continue;
		if (!*share->uuid && !by_index && card->ordinal >= 0 && index == (uint64_t)card->ordinal)
			by_index = share;
		by_order &= index >= (uint64_t)count || index == (uint64_t)(share - plan->shares);
	}
	if (!by_order || card->ordinal < 0 || card->ordinal >= count)
		return by_index;
	const struct share *share = &plan->shares[card->ordinal];
	return *share->uuid || strchr(share->id, '-') ? NULL : share;
}

static const struct share *smallest(const struct plan *plan)
{
	const struct share *best = plan->shares;
	for (const struct share *share = best; share < plan->shares + plan->count; share++) {
		unsigned __int128 own = (unsigned __int128)share->step * best->total;
		unsigned __int128 other = (unsigned __int128)best->step * share->total;
		if (own < other || (own == other && (unsigned __int128)share->job * best->total <
							    (unsigned __int128)best->job * share->total))
			best = share;
	}
	return best;
}

static uint64_t portion(uint64_t memory, uint64_t shards, uint64_t total)
{
	return (uint64_t)((unsigned __int128)memory * shards / total);
}

static struct limits limits_of(const struct plan *plan, const struct share *share, uint64_t memory)
{
	struct limits limits = {.share = share, .job = portion(memory, share->job, share->total)};
	limits.step = least(portion(memory, share->step, share->total), limits.job);
	/* A context and a framework at its cap make up a process's part, also once the cap is in whole pages. */
	uint64_t part = limits.step / share->procs, cap = part - least(plan->headroom, part / 2);
	limits.context = minus(part, round_up(cap, GPU_PAGE));
	return limits;
}

struct limits share_limits(const struct plan *plan, const struct share *share, uint64_t memory)
{
	return limits_of(plan, share, share->memory ? share->memory : memory);
}

struct limits plan_limits(const struct plan *plan, const struct device *device, const char *visible)
{
	const struct share *share = match(plan, device, visible);
	return share ? share_limits(plan, share, device->memory) : limits_of(plan, smallest(plan), device->memory);
}
