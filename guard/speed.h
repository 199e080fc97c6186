/* The plain allocation and its free are each compiled into one function, less what they seldom need. At an
 * ordinary rate their cost is that of cache and TLB misses, so their code and their data are kept together. */
#ifndef GUARD_SPEED_H
#define GUARD_SPEED_H

#define HOT __attribute__((flatten, hot))
#define COLD __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
/* For large variables that those two never read. */
#define COLD_DATA __attribute__((section(".bss.cold")))

#endif
