/* The component struct of coll/ferrule, its module's class, and the parts of Open MPI that only
 * its headers can reach. The module's functions are Rust's. */
#include "shim.h"

#include <string.h>

#include "ompi/mca/coll/base/base.h"
#include "ompi/mca/coll/base/coll_base_util.h"
#include "ompi/mca/pml/base/base.h"
#include "opal/runtime/opal_progress.h"
#if OMPI_MAJOR_VERSION >= 6
#define COLL_VERSION MCA_COLL_BASE_VERSION_3_0_0
#elif OMPI_MAJOR_VERSION == 5
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_4_0
#else
#define COLL_VERSION MCA_COLL_BASE_VERSION_2_0_0
#endif
#if OMPI_MAJOR_VERSION >= 5
/* Weak for the same reason as in host.c. */
#pragma weak ompi_ftmpi_enabled
#endif

/* In the order of src/coll/module.rs. */
#define ENTRIES(ENTRY)                                                                             \
    ENTRY(barrier) ENTRY(bcast) ENTRY(reduce) ENTRY(allreduce) ENTRY(reduce_scatter)               \
    ENTRY(reduce_scatter_block) ENTRY(allgather) ENTRY(allgatherv) ENTRY(gather) ENTRY(gatherv)    \
    ENTRY(scatter) ENTRY(scatterv) ENTRY(alltoall) ENTRY(alltoallv) ENTRY(ibarrier) ENTRY(ibcast)  \
    ENTRY(iallreduce) ENTRY(barrier_init) ENTRY(bcast_init) ENTRY(allreduce_init)
#define ONE_MORE(name) +1
enum { ENTRY_COUNT = ENTRIES(ONE_MORE) };

__attribute__((visibility("default"))) extern mca_coll_base_component_t mca_coll_ferrule_component;

static bool fits;
static int priority;

/* The library finds its state right after the base. */
typedef struct {
    mca_coll_base_module_t super;
    void *state;
    FerruleCollEntry below[ENTRY_COUNT];
} ferrule_coll_module_t;

static int reserve_tag(void *comm)
{
    return ompi_coll_base_nbc_reserve_tags(comm, 1);
}

static const char *name_of(void *comm)
{
    return ((ompi_communicator_t *)comm)->c_name;
}

static const void *proc_of(void *comm, int rank)
{
    return ompi_comm_peer_lookup(comm, rank);
}

static void *transfer(uint8_t *bytes, size_t len, int peer, int tag, void *comm, bool sends)
{
    ompi_request_t *request;
    int status = sends ? mca_pml.pml_isend(bytes, len, MPI_BYTE, peer, tag,
                                           MCA_PML_BASE_SEND_STANDARD, comm, &request)
                       : mca_pml.pml_irecv(bytes, len, MPI_BYTE, peer, tag, comm, &request);
    return status == OMPI_SUCCESS ? request : NULL;
}

static bool test(void *handle, int *error)
{
    ompi_request_t *request = handle;
    if (!REQUEST_COMPLETE(request))
        return false;
    opal_atomic_rmb();
    *error = request->req_status.MPI_ERROR;
    ompi_request_free(&request);
    return true;
}

static FerruleOpFacts classify(void *handle, const void *datatype)
{
    ompi_op_t *op = handle;
    const ompi_datatype_t *type = datatype;
    if (ompi_op_is_intrinsic(op) && ompi_datatype_is_predefined(type))
        return (FerruleOpFacts){op->op_type, ompi_op_ddt_map[type->id], ompi_op_is_commute(op)};
    return (FerruleOpFacts){-1, -1, ompi_op_is_commute(op)};
}

static void reduce(void *op, const uint8_t *source, uint8_t *target, size_t count,
                   const void *datatype)
{
    ompi_op_reduce(op, (void *)source, target, count, (void *)datatype);
}

static int refuse_cancel(ompi_request_t *request, int complete)
{
    (void)request, (void)complete;
    return MPI_ERR_REQUEST;
}

static void construct(void *handle, int (*start)(size_t, void **), int (*free)(void **))
{
    ompi_request_t *request = handle;
    OBJ_CONSTRUCT(request, ompi_coll_base_nbc_request_t);
    request->req_type = OMPI_REQUEST_COLL;
    request->req_start = (void *)start;
    request->req_free = (void *)free;
    request->req_cancel = refuse_cancel;
}

/* The MPI layer holds neither the operation nor the datatype for a request that is inactive. */
static void open_request(void *handle, void *comm, void *op, const void *datatype, bool persistent)
{
    ompi_request_t *request = handle;
    OMPI_REQUEST_INIT(request, persistent);
    request->req_status = ompi_status_empty;
    request->req_mpi_object.comm = comm;
    OBJ_RETAIN(comm);
    if (op != NULL)
        OBJ_RETAIN(op);
    if (datatype != NULL)
        OBJ_RETAIN((ompi_datatype_t *)datatype);
}

static void activate(void *handle)
{
    ompi_request_t *request = handle;
    request->req_status.MPI_ERROR = MPI_SUCCESS;
    request->req_complete = REQUEST_PENDING;
    request->req_state = OMPI_REQUEST_ACTIVE;
}

static void complete(void *handle, int error)
{
    ompi_request_t *request = handle;
    request->req_status.MPI_ERROR = error;
    ompi_request_complete(request, true);
}

static bool close_request(void **handle, void *op, const void *datatype)
{
    ompi_request_t *request = *handle;
    ompi_datatype_t *type = (void *)datatype;
    if (!REQUEST_COMPLETE(request))
        return false;
    OMPI_REQUEST_FINI(request);
    OBJ_RELEASE(request->req_mpi_object.comm);
    if (op != NULL)
        OBJ_RELEASE(op);
    if (type != NULL)
        OBJ_RELEASE(type);
    *handle = MPI_REQUEST_NULL;
    return true;
}

static const FerruleCollShim services = {
    /* Blocking collectives run one at a time, so they can share a tag with the modules below. The
     * dump has no name for this one. */
    .tag = MCA_COLL_BASE_TAG_REDUCE_SCATTER_BLOCK,
    .yields = &opal_progress_yield_when_idle,
    .byte = MPI_BYTE,
    .reserve_tag = reserve_tag,
    .name_of = name_of,
    .proc_of = proc_of,
    .transfer = transfer,
    .test = test,
    .classify = classify,
    .reduce = reduce,
    .construct = construct,
    .open = open_request,
    .activate = activate,
    .complete = complete,
    .close = close_request,
};

static void construct_module(ferrule_coll_module_t *module)
{
    module->state = NULL;
}

static void destruct_module(ferrule_coll_module_t *module)
{
    if (module->state == NULL)
        return;
    ferrule_coll_disable(module->state);
    for (int index = 0; index < ENTRY_COUNT; index++)
        if (module->below[index].module != NULL)
            OBJ_RELEASE(module->below[index].module);
}

static OBJ_CLASS_INSTANCE(ferrule_coll_module_t, mca_coll_base_module_t, construct_module,
                          destruct_module);

#if OMPI_MAJOR_VERSION >= 6
/* A module puts its own entries into the communicator, and takes them out again. */
#define INSTALL(name, function, owner)                                                             \
    comm->c_coll->coll_##name = (function), comm->c_coll->coll_##name##_module = (owner)

static int disable(mca_coll_base_module_t *base, ompi_communicator_t *comm)
{
    const FerruleCollEntry *below = ((ferrule_coll_module_t *)base)->below;
#define GIVE_BACK(name)                                                                            \
    if (comm->c_coll->coll_##name##_module == base)                                                \
        INSTALL(name, below->function, below->module);                                             \
    below++;
    ENTRIES(GIVE_BACK)
    return OMPI_SUCCESS;
}
#else
#define INSTALL(name, function, owner) (owner)->coll_##name = (function)

/* Open MPI disables only the modules whose entries a communicator has, and coll/han lets go of its
 * own below only then. This is called once for each entry. */
static int disable(mca_coll_base_module_t *base, ompi_communicator_t *comm)
{
    ferrule_coll_module_t *module = (void *)base;
    base->coll_module_disable = NULL;
    for (int index = 0; index < ENTRY_COUNT; index++) {
        mca_coll_base_module_t *below = module->below[index].module;
        if (below != NULL && below->coll_module_disable != NULL)
            below->coll_module_disable(below, comm);
    }
    return OMPI_SUCCESS;
}
#endif

/* On 4.1, coll/han hands a call on through the communicator's entries, which would come back here. */
static bool would_recurse(const ompi_communicator_t *comm)
{
    const opal_object_t *below = (void *)comm->c_coll->coll_allreduce_module;
    return OMPI_MAJOR_VERSION < 5 && below != NULL
        && !strcmp(below->obj_class->cls_name, "mca_coll_han_module_t");
}

/* Modules are enabled from the lowest priority up, so the communicator's entries are those below.
 * Where it has none, this module offers none. */
static int enable(mca_coll_base_module_t *base, ompi_communicator_t *comm)
{
    ferrule_coll_module_t *module = (void *)base;
    const void *own[ENTRY_COUNT];
    int index = 0;
    if (would_recurse(comm))
        return OMPI_SUCCESS;
    base->coll_module_disable = disable;
    module->state = ferrule_coll_enable(comm, ompi_comm_rank(comm), ompi_comm_size(comm),
                                        ENTRY_COUNT, module->below, own);
#define TAKE_OVER(name)                                                                            \
    module->below[index] = (FerruleCollEntry){comm->c_coll->coll_##name,                           \
                                              comm->c_coll->coll_##name##_module};                 \
    if (module->below[index].module != NULL) {                                                     \
        OBJ_RETAIN(module->below[index].module);                                                   \
        INSTALL(name, own[index], base);                                                           \
    }                                                                                              \
    index++;
    ENTRIES(TAKE_OVER)
    return OMPI_SUCCESS;
}

static mca_coll_base_module_t *query(ompi_communicator_t *comm, int *rank_among_modules)
{
    if (OMPI_COMM_IS_INTER(comm) || ompi_comm_size(comm) < 2)
        return NULL;
    ferrule_coll_module_t *module = OBJ_NEW(ferrule_coll_module_t);
    module->super.coll_module_enable = enable;
    *rank_among_modules = priority;
    return &module->super;
}

/* A site that has written rules for coll/tuned means them to hold. */
static bool tuned_has_rules(void)
{
    const bool *value = NULL;
    int index = mca_base_var_find("ompi", "coll", "tuned", "use_dynamic_rules");
    return index >= 0 && mca_base_var_get_value(index, &value, NULL, NULL) == OPAL_SUCCESS && *value;
}

static int init(bool progress_threads, bool mpi_threads)
{
    (void)progress_threads;
    if (!fits)
        return OMPI_ERR_NOT_AVAILABLE;
    const char *pml = shim_chosen_pml()->pmlm_version.mca_component_name;
    bool with_pml = shim_is_named(&ompi_pml_base_framework, "ferrule") && !strcmp(pml, "ferrule");
    bool by_default = (with_pml && !tuned_has_rules())
                   || shim_is_named(&ompi_coll_base_framework, "ferrule");
    const char *obstacle = OPAL_ENABLE_HETEROGENEOUS_SUPPORT ? "is built for mixed hosts" : NULL;
#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
    if (ompi_ftmpi_enabled)
        obstacle = "runs with fault tolerance";
#endif
    bool verbose = ompi_coll_base_framework.framework_verbose > 0;
    priority = ferrule_coll_init(&services, by_default, obstacle, mpi_threads, verbose);
    return priority > 0 ? OMPI_SUCCESS : OMPI_ERR_NOT_AVAILABLE;
}

static int register_component(void)
{
    /* 5.0.10 added an entry to the module, with no new version. */
    fits = shim_attach()
        && shim_same_size(OBJ_CLASS(mca_coll_base_module_t), sizeof(mca_coll_base_module_t))
        && shim_same_size(OBJ_CLASS(ompi_coll_base_nbc_request_t),
                          sizeof(ompi_coll_base_nbc_request_t));
    if (fits)
        ferrule_register(&mca_coll_ferrule_component, "ferrule");
    else if (shim_is_named(&ompi_coll_base_framework, "ferrule")
             || shim_is_named(&ompi_pml_base_framework, "ferrule")
             || getenv("OMPI_MCA_coll_ferrule_priority") != NULL)
        shim_explain_misfit("coll/ferrule");
    return OMPI_SUCCESS;
}

static int close_component(void)
{
    if (priority > 0)
        ferrule_coll_finalize();
    priority = 0;
    return OMPI_SUCCESS;
}

mca_coll_base_component_t mca_coll_ferrule_component = {
    .collm_version = {
        COLL_VERSION,
        .mca_component_name = "ferrule",
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_register_component_params = register_component,
        .mca_close_component = close_component,
    },
    .collm_init_query = init,
    .collm_comm_query = query,
};
