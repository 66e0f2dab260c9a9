/* A library to preload under valgrind. pml/ob1 never sets the padding in its headers, and a
 * suppression of the system calls that send them would hide every other byte as well. So this sets
 * the bytes that are ob1's to write, on their way into the BTLs, and no others. */
#include "opal_config.h"

#include <assert.h>
#include <mpi.h>
#include <string.h>
#include <valgrind/memcheck.h>

#include "opal/mca/btl/base/base.h"

typedef mca_btl_base_module_t Module;
typedef mca_btl_base_descriptor_t Descriptor;
typedef struct mca_btl_base_endpoint_t Endpoint;

enum { MOST_MODULES = 8 };

static Module *modules[MOST_MODULES], originals[MOST_MODULES];

static const Module *original(const Module *module)
{
    int index = 0;
    while (modules[index] != module)
        index++;
    return &originals[index];
}

static Descriptor *cleared(Descriptor *descriptor, size_t size)
{
    if (descriptor)
        memset(descriptor->des_segments[0].seg_addr.pval, 0, size);
    return descriptor;
}

static Descriptor *alloc(Module *module, Endpoint *to, uint8_t order, size_t size, uint32_t flags)
{
    return cleared(original(module)->btl_alloc(module, to, order, size, flags), size);
}

static Descriptor *prepare_src(Module *module, Endpoint *to, struct opal_convertor_t *data,
                               uint8_t order, size_t reserve, size_t *size, uint32_t flags)
{
    return cleared(original(module)->btl_prepare_src(module, to, data, order, reserve, size, flags),
                   reserve);
}

static int sendi(Module *module, Endpoint *to, struct opal_convertor_t *data, void *header,
                 size_t header_size, size_t size, uint8_t order, uint32_t flags,
                 mca_btl_base_tag_t tag, Descriptor **declined)
{
    VALGRIND_MAKE_MEM_DEFINED(header, header_size);
    int status = original(module)->btl_sendi(module, to, data, header, header_size, size, order,
                                             flags, tag, declined);
    if (status != OPAL_SUCCESS && declined)
        cleared(*declined, header_size);
    return status;
}

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *provided)
{
    int status = PMPI_Init_thread(argc, argv, wanted, provided), count = 0;
    mca_btl_base_selected_module_t *selected;
    OPAL_LIST_FOREACH (selected, &mca_btl_base_modules_initialized, mca_btl_base_selected_module_t) {
        assert(count < MOST_MODULES);
        Module *module = modules[count] = selected->btl_module;
        originals[count++] = *module;
        module->btl_alloc = alloc;
        module->btl_prepare_src = prepare_src;
        module->btl_sendi = sendi;
    }
    return status;
}
