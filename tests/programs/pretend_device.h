/* The memory of a pretend device. Its addresses lie in a range that the processor cannot touch, and
 * the bytes behind them lie in a second range, right after the first. */
#include <stdbool.h>
#include <stdint.h>

#define DEVICE_START ((uintptr_t)1 << 38)
#define DEVICE_SIZE ((uintptr_t)64 << 20)

static inline bool on_device(const void *address)
{
    return (uintptr_t)address - DEVICE_START < DEVICE_SIZE;
}

/* Where the bytes of any buffer really are. */
static inline unsigned char *behind(const void *address)
{
    return (unsigned char *)address + (on_device(address) ? DEVICE_SIZE : 0);
}
