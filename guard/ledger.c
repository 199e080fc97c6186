/* Each process writes one slot per GPU and reads the others, so nobody waits for anybody.
 *
 * A slot is alive while the byte at its index is locked. The lock belongs to an open file description that
 * only the process's mapping keeps open, and a child does not inherit that mapping. So it lasts exactly as
 * long as the address space, and no process id is needed.
 *
 * The file is the job's own, and anything may be in it. There is no header to get wrong: a slot counts if it
 * names this GPU, until it proves to be unlocked, and a process that finds its own spoilt takes a new one. */
#include "accounts.h"

/* Linux 3.15 has these. The headers of glibc 2.17 do not. */
#ifndef F_OFD_SETLK
#define F_OFD_GETLK 36
#define F_OFD_SETLK 37
#endif

enum { SLOTS = 2047, SUMMARIES = 64, SMALLEST_PAGE = 4096, FUTEX_WAIT_HERE = 128 };

struct slot {
	_Atomic uint64_t turn; /* odd while it is taken; rises with each change of hands */
	_Atomic uint64_t gpu, step, held;
};

/* Version 1 of the format. */
struct ledger {
	_Atomic uint64_t extent; /* no slot from here on was ever taken */
	uint64_t missed; /* set by a process whose memory is not counted */
	uint64_t unused[2];
	struct slot slots[SLOTS];
	/* One that has its slot's turn, and else 0, says that the slot's process keeps the summary. */
	struct note {
		uint64_t turn;
		uint32_t pid, zeros[5]; /* release 0.2.0 reads these */
	} notes[SLOTS];
	struct ledger_tally tally;
	struct ledger_summary summaries[SUMMARIES];
};

const char *ledger_path = "";

static uint32_t extent(const struct ledger *ledger)
{
	return (uint32_t)least(ledger->extent, SLOTS);
}

/* Reading a mapped page past the end of the file raises SIGBUS. FUTEX_WAIT with a zero timeout probes it, and
 * returns EFAULT instead. */
static bool backed(const struct ledger *ledger, size_t offset)
{
	const char *word = (const char *)ledger + offset;
	return !syscall(SYS_futex, word, FUTEX_WAIT_HERE, 0x5ca1ab1e, &(struct timespec){0}) || errno != EFAULT;
}

/* Gives the lock's type after the command, or -1. */
static int ask_lock(int fd, int command, uint32_t index)
{
	struct flock byte = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
	return syscall(SYS_fcntl, fd, command, &byte) ? -1 : byte.l_type;
}

/* Takes no lock, so a process that is stopped here holds nothing up. */
static void strike_out_ended(struct ledger *ledger, int fd)
{
	for (uint32_t i = 0; i < extent(ledger); i++) {
		uint64_t turn = ledger->slots[i].turn;
		if (turn % 2 && ask_lock(fd, F_OFD_GETLK, i) == F_UNLCK)
			atomic_compare_exchange_strong(&ledger->slots[i].turn, &turn, turn + 1);
	}
}

/* The functions that join give NULL, or the reason why they could not. */
static const char *take_slot(struct ledger_entry *entry, struct ledger *ledger, int fd)
{
	strike_out_ended(ledger, fd);
	for (uint32_t i = 0; i < SLOTS; i++) {
		struct slot *slot = &ledger->slots[i];
		if (slot->turn % 2 && i < extent(ledger))
			continue;
		if (ask_lock(fd, F_OFD_SETLK, i) < 0) {
			if (errno != EAGAIN && errno != EACCES)
				return strerror(errno);
			continue;
		}
		slot->held = 0;
		slot->gpu = entry->gpu;
		slot->step = entry->step;
		slot->turn = entry->turn = (slot->turn | 1) + 2;
		raise_to(&ledger->extent, i + 1);
		slot->held = entry->held;
		entry->index = i;
		return NULL;
	}
	return "it is full";
}

/* Every page is allocated now, because a full filesystem would be fatal later. */
static const char *prepare_file(int fd, struct stat *file)
{
	const off_t size = sizeof(struct ledger);
	struct rlimit limit;
	if (syscall(SYS_fstat, fd, file) || !S_ISREG(file->st_mode) || file->st_uid != syscall(SYS_geteuid))
		return "it is not a plain file of this user's";
	if (file->st_size < size && !getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < (rlim_t)size)
		return "the limit on file sizes is too low";
	long failed;
	while ((failed = syscall(SYS_fallocate, fd, 0, (off_t)0, size)) && errno == EINTR)
		;
	if (failed && (errno == EOPNOTSUPP || errno == ENOSYS))
		failed = file->st_size < size ? syscall(SYS_ftruncate, fd, size) : 0;
	return failed ? strerror(errno) : NULL;
}

static const char *map_file(struct ledger_entry *entry, int fd)
{
	struct stat file;
	const char *fault = prepare_file(fd, &file);
	if (fault)
		return fault;
	struct ledger *ledger = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (ledger == MAP_FAILED)
		return strerror(errno);
	if (madvise(ledger, sizeof *ledger, MADV_DONTFORK))
		fault = strerror(errno);
	for (size_t offset = 0; !fault && offset < sizeof *ledger; offset += SMALLEST_PAGE)
		if (!backed(ledger, offset))
			fault = "it is cut short";
	if (fault || (fault = take_slot(entry, ledger, fd))) {
		munmap(ledger, sizeof *ledger);
		return fault;
	}
	entry->ledger = ledger;
	entry->job_peak = entry->own_peak = entry->shared_peak = 0;
	entry->device = file.st_dev;
	entry->inode = file.st_ino;
	ledger->notes[entry->index] = (struct note){.turn = entry->turn, .pid = (uint32_t)syscall(SYS_getpid)};
	return NULL;
}

static int open_file(void)
{
	return (int)syscall(SYS_openat, AT_FDCWD, ledger_path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
}

static void join(struct ledger_entry *entry)
{
	if (entry->ledger)
		munmap(entry->ledger, sizeof *entry->ledger);
	entry->ledger = NULL;
	int fd = open_file();
	const char *fault = !*ledger_path ? "no path is set" : fd < 0 ? strerror(errno) : map_file(entry, fd);
	if (fd >= 0)
		syscall(SYS_close, fd);
	if (fault)
		SAY_ONCE("cannot use the job's ledger (SHARDGUARD_LEDGER=%.300s): %s; "
			 "this process holds itself to the budget without counting the others",
			 ledger_path, fault);
}

static bool slot_intact(const struct ledger_entry *entry)
{
	const struct slot *slot = &entry->ledger->slots[entry->index];
	return entry->index < extent(entry->ledger) && slot->turn == entry->turn && slot->gpu == entry->gpu &&
	       slot->step == entry->step && slot->held == entry->held;
}

static bool is_mapped_file(const struct ledger_entry *entry, const struct stat *file)
{
	return file->st_dev == entry->device && file->st_ino == entry->inode;
}

/* As when state_dir was removed, and a later step has made a new ledger. One that is only gone still serves. */
static bool replaced(const struct ledger_entry *entry)
{
	struct stat file;
	return !syscall(SYS_newfstatat, AT_FDCWD, ledger_path, &file, AT_SYMLINK_NOFOLLOW) &&
	       !is_mapped_file(entry, &file) && file.st_uid == syscall(SYS_geteuid);
}

COLD void ledger_verify(struct ledger_entry *entry)
{
	time_t now = time(NULL);
	bool sound = entry->ledger ? backed(entry->ledger, sizeof *entry->ledger - sizeof(uint32_t)) &&
					     slot_intact(entry) && !replaced(entry)
				   : now == entry->second; /* a process on its own tries once a second */
	entry->second = now;
	if (!sound)
		join(entry);
}

void ledger_check(struct ledger_entry *entry)
{
	if (time(NULL) != entry->second || (entry->ledger && !slot_intact(entry)))
		ledger_verify(entry);
}

void ledger_publish(struct ledger_entry *entry, uint64_t held)
{
	/* Of two processes that each publish a rise and then read, at least one must see the other's. */
	if (entry->ledger && held > entry->held)
		atomic_store(&entry->ledger->slots[entry->index].held, held);
	else if (entry->ledger)
		atomic_store_explicit(&entry->ledger->slots[entry->index].held, held, memory_order_release);
	entry->held = held;
}

/* Apart from its callers, the loop has the registers to itself. */
HOT struct use ledger_others(const struct ledger_entry *entry)
{
	const struct ledger *ledger = entry->ledger;
	if (!ledger || ledger->extent <= 1) /* which is this process's own slot */
		return (struct use){0};
	/* Copies, since the compiler would read the entry again after each atomic load. */
	const uint64_t gpu = entry->gpu, step = entry->step;
	const struct slot *own = &ledger->slots[entry->index], *end = &ledger->slots[extent(ledger)];
	uint64_t in_job = 0, in_step = 0, every_bit = 0;
	for (const struct slot *slot = ledger->slots; slot < end; slot++) {
		if (!LIKELY(slot->gpu == gpu) || !LIKELY(slot->turn % 2) || !LIKELY(slot != own))
			continue;
		uint64_t held = slot->held;
		every_bit |= held;
		in_job += held;
		if (LIKELY(slot->step == step))
			in_step += held;
	}
	bool may_have_overflowed = every_bit > UINT64_MAX / SLOTS; /* only in a damaged file */
	return may_have_overflowed ? (struct use){UINT64_MAX, UINT64_MAX} : (struct use){in_job, in_step};
}

struct holders ledger_holders(const struct ledger_entry *entry, bool in_step)
{
	struct holders found = {.count = 1, .most = entry->held};
	for (uint32_t i = 0; entry->ledger && i < extent(entry->ledger); i++) {
		const struct slot *slot = &entry->ledger->slots[i];
		bool counts = slot->turn % 2 && slot->gpu == entry->gpu && (!in_step || slot->step == entry->step);
		uint64_t held = counts && i != entry->index ? slot->held : 0;
		found.count += held > 0;
		if (held > found.most) {
			found.most = held;
			found.pid = entry->ledger->notes[i].turn == slot->turn ? entry->ledger->notes[i].pid : 0;
		}
	}
	return found;
}

struct ledger_tally *ledger_tally(const struct ledger_entry *entry)
{
	static struct ledger_tally unread;
	return entry->ledger && backed(entry->ledger, offsetof(struct ledger, tally)) ? &entry->ledger->tally : &unread;
}

void ledger_mark_missed(void)
{
	int fd = open_file();
	struct stat file;
	if (fd >= 0 && !prepare_file(fd, &file))
		syscall(SYS_pwrite64, fd, "\1", 1, offsetof(struct ledger, missed));
	if (fd >= 0)
		syscall(SYS_close, fd);
}

struct ledger_summary *ledger_summary(const struct ledger_entry *entry)
{
	static struct ledger_summary unread;
	for (int i = 0; entry->ledger && i < SUMMARIES; i++) {
		struct ledger_summary *summary = &entry->ledger->summaries[i];
		uint64_t gpu = 0;
		if (atomic_compare_exchange_strong(&summary->gpu, &gpu, entry->gpu) || gpu == entry->gpu)
			return summary;
	}
	return &unread;
}

COLD void ledger_reap(struct ledger_entry *entry)
{
	ledger_verify(entry);
	if (!entry->ledger || !ledger_others(entry).job)
		return;
	struct stat file;
	int fd = open_file();
	if (fd < 0 && (errno == EMFILE || errno == ENFILE))
		return;
	bool same = fd >= 0 && !syscall(SYS_fstat, fd, &file) && is_mapped_file(entry, &file) &&
		    file.st_size >= (off_t)sizeof *entry->ledger;
	if (same)
		strike_out_ended(entry->ledger, fd);
	if (fd >= 0)
		syscall(SYS_close, fd);
	/* Without the file nobody could tell the dead from the living any more. */
	if (!same)
		join(entry);
}
