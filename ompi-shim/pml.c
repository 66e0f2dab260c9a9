/* The component struct of the PML, and the parts of Open MPI that only its headers can reach. The
 * module's functions are Rust's. */
#include "shim.h"

#include <string.h>

#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/mca/pml/base/pml_base_bsend.h"
#if OMPI_MAJOR_VERSION >= 5
#define PML_VERSION MCA_PML_BASE_VERSION_2_1_0
#else
#define PML_VERSION MCA_PML_BASE_VERSION_2_0_0
#endif

#define NAME "ferrule"

__attribute__((visibility("default"))) extern mca_pml_base_component_t mca_pml_ferrule_component;

static bool fits, named, started;

static int check_selected(const void *const *procs, size_t count)
{
    return mca_pml_base_pml_check_selected(NAME, (struct ompi_proc_t **)procs, count);
}

/* From 6.0 on, a communicator or its session may have a buffer of its own. */
static uint8_t *take_buffered(void *comm, size_t size)
{
#if OMPI_MAJOR_VERSION >= 6
    uint8_t *space = mca_pml_base_bsend_request_alloc_buf(comm, size);
    if (space != NULL)
        OBJ_RETAIN(comm);
    return space;
#else
    (void)comm;
    return mca_pml_base_bsend_request_alloc_buf(size);
#endif
}

static void release_buffered(void *comm, uint8_t *space)
{
#if OMPI_MAJOR_VERSION >= 6
    mca_pml_base_bsend_request_free(comm, space);
    OBJ_RELEASE(comm);
#else
    (void)comm;
    mca_pml_base_bsend_request_free(space);
#endif
}

static void hold_datatype(const void *handle, bool hold)
{
    ompi_datatype_t *datatype = (ompi_datatype_t *)handle;
    if (ompi_datatype_is_predefined(datatype))
        return;
    if (hold) {
        OBJ_RETAIN(datatype);
    } else {
        OBJ_RELEASE(datatype);
    }
}

static const FerrulePmlShim services = {
    .check_selected = check_selected,
    .take_buffered = take_buffered,
    .release_buffered = release_buffered,
    .hold_datatype = hold_datatype,
    .messages = &shim_messages,
};

static int register_component(void)
{
    fits = shim_attach();
    if (fits)
        ferrule_register(&mca_pml_ferrule_component, NAME);
    return OMPI_SUCCESS;
}

static int open_component(void)
{
    named = shim_is_named(&ompi_pml_base_framework, NAME);
    if (!fits) {
        if (named)
            shim_explain_misfit(NAME);
        return OMPI_SUCCESS;
    }
    /* Open MPI starts only the PMLs on this list, which holds the first name that the user gave. */
    opal_pointer_array_add(&mca_pml_base_pml, strdup(NAME));
    ferrule_pml_opened(shim_names_none(ompi_pml_base_framework.framework_selection));
    return OMPI_SUCCESS;
}

static mca_pml_base_module_t *init(int *priority, bool progress_threads, bool mpi_threads)
{
    static mca_pml_base_module_t module;
    if (!fits)
        return NULL;
    bool verbose = ompi_pml_base_framework.framework_verbose > 0;
    started = ferrule_pml_init(&module, &services, named, mpi_threads, verbose, priority);
    /* osc/rdma needs the BTLs, which up to 5.0.8 only pml/ob1 starts. */
    if (started && OMPI_MAJOR_VERSION >= 5)
        mca_bml_base_init(progress_threads, mpi_threads);
    return started ? &module : NULL;
}

static int finalize(void)
{
    if (started)
        ferrule_pml_finalize();
    started = false;
    return OMPI_SUCCESS;
}

mca_pml_base_component_t mca_pml_ferrule_component = {
    .pmlm_version = {
        PML_VERSION,
        .mca_component_name = NAME,
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_register_component_params = register_component,
        .mca_open_component = open_component,
    },
    .pmlm_init = init,
    .pmlm_finalize = finalize,
};
