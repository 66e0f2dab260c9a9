/* The memory of a pretend device. Its addresses are those of host memory with one more bit, so that
 * the processor cannot touch them, and the bytes behind them are that host memory. */
#include <stdbool.h>
#include <stdint.h>

#define DEVICE_BIT ((uintptr_t)1 << 54)

static inline void *to_device(const void *host)
{
    return (void *)((uintptr_t)host | DEVICE_BIT);
}

static inline bool on_device(const void *address)
{
    return (uintptr_t)address / DEVICE_BIT == 1;
}

/* Where the bytes of any buffer really are. */
static inline unsigned char *behind(const void *address)
{
    return (unsigned char *)((uintptr_t)address & ~DEVICE_BIT);
}
