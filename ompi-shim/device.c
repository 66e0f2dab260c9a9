/* Memory on a GPU: through the accelerator framework from Open MPI 5.0 on, and through the CUDA
 * support of a 4.1 that has it. */
#include "shim.h"

#if OMPI_MAJOR_VERSION >= 5
#include <string.h>

#include "opal/mca/accelerator/base/base.h"
/* Weak for the same reason as in host.c. */
#pragma weak opal_accelerator
#pragma weak opal_accelerator_base_selected_component

enum { ANY = MCA_ACCELERATOR_NO_DEVICE_ID };

static bool start(void)
{
    return strcmp(opal_accelerator_base_selected_component.base_version.mca_component_name, "null");
}

static void stop(void)
{
}

static bool holds(size_t address)
{
    int device;
    uint64_t flags;
    return opal_accelerator.check_addr((void *)address, &device, &flags) > 0;
}

static bool copy(uint8_t *to, const uint8_t *from, size_t size)
{
    return opal_accelerator.mem_copy(ANY, ANY, to, from, size, MCA_ACCELERATOR_TRANSFER_UNSPEC) == 0;
}

static void pin(uint8_t *start, size_t size)
{
    opal_accelerator.host_register(ANY, start, size);
}

#elif OPAL_CUDA_SUPPORT
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

#include "opal/datatype/opal_convertor.h"
#include "opal/datatype/opal_datatype_cuda.h"
#include "opal/mca/installdirs/installdirs.h"
#include "opal/runtime/opal_params.h"
#pragma weak opal_cuda_support

/* A function of libmca_common_cuda, which only the components that use CUDA bring into a process. */
static void *common_cuda(const char *name)
{
    char path[PATH_MAX];
    void *function = dlsym(RTLD_DEFAULT, name);
    if (function != NULL)
        return function;
    snprintf(path, sizeof path, "%s/libmca_common_cuda.so.40", opal_install_dirs.libdir);
    void *library = dlopen(path, RTLD_LAZY | RTLD_GLOBAL);
    return library == NULL ? NULL : dlsym(library, name);
}

/* Until this is called, Open MPI takes every buffer for host memory. */
static bool start(void)
{
    int (*init)(void) = opal_cuda_support ? common_cuda("mca_common_cuda_stage_one_init") : NULL;
    return init != NULL && init() == OPAL_SUCCESS;
}

static void stop(void)
{
    ((void (*)(void))common_cuda("mca_common_cuda_fini"))();
}

static bool holds(size_t address)
{
    return opal_cuda_check_one_buf((char *)address, NULL);
}

/* Open MPI ends the process if this fails. */
static bool copy(uint8_t *to, const uint8_t *from, size_t size)
{
    return opal_cuda_memcpy_sync(to, from, size) == to;
}

static void pin(uint8_t *start, size_t size)
{
    ((void (*)(void *, size_t, char *))common_cuda("mca_common_cuda_register"))(start, size, "ferrule");
}
#endif

const FerruleDeviceShim *shim_devices(void)
{
#if OMPI_MAJOR_VERSION >= 5 || OPAL_CUDA_SUPPORT
    static const FerruleDeviceShim services = {start, stop, holds, copy, pin};
    return &services;
#else
    return NULL;
#endif
}
