/* An accelerator component of Open MPI 5.0 for the memory of pretend_device.h. Whoever copies that
 * memory in another way gets SIGSEGV or EFAULT, as with a real GPU. All its work is done at once,
 * and it prints how much that was. */
#include "opal_config.h"

#include <stdio.h>
#include <string.h>

#include "opal/constants.h"
#include "opal/mca/accelerator/accelerator.h"
#include "pretend_device.h"

static int check_addr(const void *address, int *device, uint64_t *flags)
{
    *device = 0;
    *flags = 0;
    return on_device(address);
}

static struct {
    const char *start, *end;
} pinned[64];
static _Atomic size_t pins, copied, copied_pinned;

static int pin(int, void *start, size_t size)
{
    size_t slot = pins++ % 64;
    pinned[slot].start = start, pinned[slot].end = (char *)start + size;
    return OPAL_SUCCESS;
}

static int move(int, int, void *to, const void *from, size_t size, opal_accelerator_transfer_type_t)
{
    const char *host = on_device(to) ? from : to;
    copied += size;
    for (size_t slot = 0; slot < pins && slot < 64; slot++)
        copied_pinned += host >= pinned[slot].start && host + size <= pinned[slot].end ? size : 0;
    memmove(behind(to), behind(from), size);
    return OPAL_SUCCESS;
}

static int start_copy(int, int, void *to, const void *from, size_t size,
                      opal_accelerator_stream_t *, opal_accelerator_transfer_type_t kind)
{
    return move(0, 0, to, from, size, kind);
}

static int create_stream(int, opal_accelerator_stream_t **stream)
{
    *stream = OBJ_NEW(opal_accelerator_stream_t);
    return OPAL_SUCCESS;
}

static int create_event(int, opal_accelerator_event_t **event)
{
    *event = OBJ_NEW(opal_accelerator_event_t);
    return OPAL_SUCCESS;
}

static int succeed()
{
    return OPAL_SUCCESS;
}

static int refuse()
{
    return OPAL_ERR_NOT_IMPLEMENTED;
}

static opal_accelerator_base_module_t *init(void)
{
    static opal_accelerator_base_module_t module = {
        .check_addr = check_addr,
        .mem_copy = move,
        .mem_move = move,
        .mem_copy_async = start_copy,
        .create_stream = create_stream,
        .create_event = create_event,
        .record_event = succeed,
        .query_event = succeed,
        .host_register = pin,
        .host_unregister = succeed,
        .mem_alloc = refuse,
        .mem_release = refuse,
        .get_address_range = refuse,
        .get_buffer_id = refuse,
        .get_device = refuse,
        .get_device_pci_attr = refuse,
        .device_can_access_peer = refuse,
    };
    return &module;
}

static void finalize(opal_accelerator_base_module_t *)
{
    printf("the device copied %zu bytes, %zu of them pinned\n", copied, copied_pinned);
}

opal_accelerator_base_component_t mca_accelerator_pretend_component = {
    .base_version = {OPAL_ACCELERATOR_BASE_VERSION_1_0_0, .mca_component_name = "pretend"},
    .accelerator_init = init,
    .accelerator_finalize = finalize,
};
