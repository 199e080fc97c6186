#ifndef GUARD_MESSAGE_H
#define GUARD_MESSAGE_H

#include <stdatomic.h>
#include <stdint.h>

/* One line on standard error. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

#define SAY_ONCE(...)                                       \
	do {                                                \
		static atomic_flag said = ATOMIC_FLAG_INIT; \
		if (!atomic_flag_test_and_set(&said))       \
			say(__VA_ARGS__);                   \
	} while (0)

struct size_text {
	char text[32];
};

/* "3.5 GiB", "200 MiB" or "512 bytes". */
struct size_text size_text(uint64_t bytes);

#endif
