/* The component struct of the MTL, named by -DCOMPONENT, and the parts of Open MPI that only its
 * headers can reach. The module's functions are Rust's. */
#include "shim.h"

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/bml/base/base.h"
#include "ompi/mca/hook/base/base.h"
#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/request/request.h"

#define NAME STRING(COMPONENT)
#define SYMBOL_(name) mca_mtl_##name##_component
#define SYMBOL(name) SYMBOL_(name)

__attribute__((visibility("default"))) extern mca_mtl_base_component_2_0_0_t SYMBOL(COMPONENT);

static bool fits, named;
/* Open MPI takes its address in the query, before the library fills it in. */
static mca_mtl_base_module_t module;

/* Each start of a buffered send points the request's convertor at a copy in the attached buffer,
 * and before 6.0 pml/cm never points it back, so a persistent one would send its first data again. cm's
 * headers are not installed: these are the fields that precede the two pointers that it passes. */
struct before_convertor {
    ompi_communicator_t *comm;
    ompi_datatype_t *datatype;
};

struct before_request {
    const void *address;
    size_t bytes;
    int32_t peer, tag;
    void *copy;
    bool blocking;
};

static void *rewind_buffered(void *comm, void *handle, void *mtl_request)
{
    opal_convertor_t *convertor = handle;
    const struct before_convertor *base = (struct before_convertor *)handle - 1;
    const struct before_request *send = (struct before_request *)mtl_request - 1;
    if (OMPI_MAJOR_VERSION >= 6 || !((mca_mtl_request_t *)mtl_request)->ompi_req->req_persistent
        || send->bytes == 0 || base->comm != comm || send->copy != convertor->pBaseBuf)
        return NULL;
    const opal_datatype_t *type = &base->datatype->super;
    opal_convertor_prepare_for_send(convertor, type, send->bytes / type->size, send->address);
    return send->copy;
}

static const FerruleMtlShim services = {
    .rewind_buffered = rewind_buffered,
    .messages = &shim_messages,
};

static int register_component(void)
{
    fits = shim_attach();
    if (fits)
        ferrule_register(&SYMBOL(COMPONENT), NAME);
    return OMPI_SUCCESS;
}

/* It runs once, also if the component has lost and been closed by then. */
static void started(int argc, char **argv, int requested, int *provided)
{
    (void)argc, (void)argv, (void)requested, (void)provided;
    ferrule_mtl_started(NAME, shim_chosen_pml()->pmlm_version.mca_component_name);
}

static ompi_hook_base_component_t hook = {.hookm_mpi_init_bottom = started};

static int open_component(void)
{
    named = shim_is_named(&ompi_mtl_base_framework, NAME);
    if (named && fits) {
        ompi_hook_base_register_callbacks(&hook);
        ferrule_mtl_named(&SYMBOL(COMPONENT), NAME, ompi_mtl_base_framework.framework_verbose > 0);
    } else if (named) {
        shim_explain_misfit(NAME);
    }
    return OMPI_SUCCESS;
}

static int query(mca_base_module_t **found, int *priority)
{
    *found = NULL;
    if (!named || !fits || ferrule_pml_stands_in())
        return OMPI_ERR_NOT_AVAILABLE;
    *found = (mca_base_module_t *)&module;
    *priority = ferrule_mtl_priority(NAME);
    return OMPI_SUCCESS;
}

#if OMPI_MAJOR_VERSION >= 5
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads, bool *accelerators)
{
    *accelerators = false;
#else
static mca_mtl_base_module_t *init(bool progress_threads, bool mpi_threads)
{
#endif
    /* osc/rdma needs the BTLs, which from 5.0.0 to 5.0.8 only pml/ob1 starts. */
    if (OMPI_MAJOR_VERSION >= 5)
        mca_bml_base_init(progress_threads, mpi_threads);
    bool verbose = ompi_mtl_base_framework.framework_verbose > 0;
    ferrule_mtl_init(&module, &services, NAME, mpi_threads, verbose);
    return &module;
}

mca_mtl_base_component_2_0_0_t SYMBOL(COMPONENT) = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = NAME,
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_register_component_params = register_component,
        .mca_open_component = open_component,
        .mca_query_component = query,
    },
    .mtl_init = init,
};
