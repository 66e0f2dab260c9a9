/* The component struct of the windows, and the parts of Open MPI that only its headers can reach.
 * The module's functions are Rust's. */
#include "shim.h"

#include <float.h>
#include <strings.h>

#include "ompi/communicator/communicator.h"
#include "ompi/datatype/ompi_datatype.h"
#include "ompi/mca/op/op.h"
#include "ompi/mca/osc/base/base.h"
#include "ompi/request/request.h"
#include "ompi/win/win.h"
#if OMPI_MAJOR_VERSION >= 5
#define INFO_TEXT const char
#else
#define INFO_TEXT char
#endif

#if OMPI_MAJOR_VERSION >= 6
#define OSC_VERSION OMPI_OSC_BASE_VERSION_4_0_0
typedef ptrdiff_t unit_t;
#else
#define OSC_VERSION OMPI_OSC_BASE_VERSION_3_0_0
typedef int unit_t;
#endif

#define NAME "ferrule"

__attribute__((visibility("default"))) extern ompi_osc_base_component_t mca_osc_ferrule_component;

static bool fits, named;
static int priority = -1;

static FerruleProcName member(void *comm, int rank)
{
    opal_process_name_t name = ompi_group_get_proc_name(((ompi_communicator_t *)comm)->c_local_group, rank);
    return (FerruleProcName){.job = name.jobid, .rank = name.vpid};
}

static int barrier(void *handle)
{
    ompi_communicator_t *comm = handle;
    return comm->c_coll->coll_barrier(comm, comm->c_coll->coll_barrier_module);
}

static int allgather(void *handle, const uint8_t *own, int size, uint8_t *all)
{
    ompi_communicator_t *comm = handle;
    return comm->c_coll->coll_allgather(own, size, MPI_BYTE, all, size, MPI_BYTE, comm,
                                        comm->c_coll->coll_allgather_module);
}

static void free_comm(void *handle)
{
    ompi_communicator_t *comm = handle;
    ompi_comm_free(&comm);
}

static int group_size(void *group)
{
    return ompi_group_size(group);
}

static void translate(void *group, void *win, const int *ranks, int *in_window)
{
    ompi_group_translate_ranks(group, ompi_group_size(group), ranks, ((ompi_win_t *)win)->w_group,
                               in_window);
}

/* From ompi/op/op.h, which includes a header that Debian does not install. */
extern int ompi_op_ddt_map[];

#define TYPE(name) OMPI_OP_BASE_TYPE_##name

static char kind_of(int type)
{
    switch (type) {
    case TYPE(INT8_T): case TYPE(INT16_T): case TYPE(INT32_T): case TYPE(INT64_T): case TYPE(LONG):
    case TYPE(INTEGER): case TYPE(INTEGER1): case TYPE(INTEGER2): case TYPE(INTEGER4):
    case TYPE(INTEGER8): case TYPE(INTEGER16): case TYPE(LOGICAL):
        return 'i';
    case TYPE(UINT8_T): case TYPE(UINT16_T): case TYPE(UINT32_T): case TYPE(UINT64_T):
    case TYPE(UNSIGNED_LONG): case TYPE(BOOL): case TYPE(BYTE):
        return 'u';
#if OMPI_MAJOR_VERSION >= 5
    case TYPE(C_SHORT_FLOAT_COMPLEX):
        return 'c';
    case TYPE(SHORT_FLOAT):
#endif
    case TYPE(FLOAT): case TYPE(DOUBLE): case TYPE(LONG_DOUBLE): case TYPE(REAL): case TYPE(REAL2):
    case TYPE(REAL4): case TYPE(REAL8): case TYPE(REAL16): case TYPE(DOUBLE_PRECISION):
        return 'r';
    case TYPE(C_FLOAT_COMPLEX): case TYPE(C_DOUBLE_COMPLEX): case TYPE(C_LONG_DOUBLE_COMPLEX):
        return 'c';
    case TYPE(SHORT_INT): case TYPE(2INT): case TYPE(LONG_INT): case TYPE(2INTEGER):
        return 'I';
    case TYPE(FLOAT_INT): case TYPE(DOUBLE_INT): case TYPE(LONG_DOUBLE_INT):
        return 'R';
    case TYPE(2REAL): case TYPE(2DOUBLE_PRECISION):
        return 'P';
    }
    return 0;
}

static FerruleElementFacts element(const void *handle)
{
    ompi_datatype_t *datatype = (ompi_datatype_t *)handle;
    if (!ompi_datatype_is_predefined(datatype))
        datatype = ompi_datatype_get_single_predefined_type_from_args(datatype);
    if (datatype == NULL)
        return (FerruleElementFacts){0};
    int type = ompi_op_ddt_map[datatype->id];
    return (FerruleElementFacts){
        .kind = kind_of(type),
        .size = datatype->super.size,
        .extended = LDBL_MANT_DIG == 64 && type != TYPE(REAL16),
    };
}

static int free_request(ompi_request_t **request)
{
    if (!REQUEST_COMPLETE(*request))
        return MPI_ERR_REQUEST;
    OMPI_REQUEST_FINI(*request);
    OBJ_RELEASE(*request);
    *request = MPI_REQUEST_NULL;
    return OMPI_SUCCESS;
}

static void *new_request(void *win)
{
    ompi_request_t *request = OBJ_NEW(ompi_request_t);
    OMPI_REQUEST_INIT(request, false);
    request->req_type = OMPI_REQUEST_WIN;
    request->req_state = OMPI_REQUEST_ACTIVE;
    request->req_status = ompi_request_empty.req_status;
    request->req_free = free_request;
    request->req_mpi_object.win = win;
    return request;
}

static void complete(void *handle, int error)
{
    ompi_request_t *request = handle;
    request->req_status.MPI_ERROR = error;
    ompi_request_complete(request, true);
}

static const FerruleOscShim services = {
    .member = member,
    .barrier = barrier,
    .allgather = allgather,
    .free_comm = free_comm,
    .group_size = group_size,
    .translate = translate,
    .element = element,
    .ops = {MPI_SUM, MPI_REPLACE, MPI_NO_OP, MPI_MAX, MPI_MIN, MPI_PROD, MPI_LAND, MPI_BAND,
            MPI_LOR, MPI_BOR, MPI_LXOR, MPI_BXOR, MPI_MAXLOC, MPI_MINLOC},
    .finished = &ompi_request_empty,
    .new_request = new_request,
    .complete = complete,
};

static int register_component(void)
{
    fits = shim_attach();
    if (fits)
        ferrule_register(&mca_osc_ferrule_component, NAME);
    return OMPI_SUCCESS;
}

static int open_component(void)
{
    named = shim_is_named(&ompi_osc_base_framework, NAME);
    if (named && !fits)
        shim_explain_misfit(NAME);
    return OMPI_SUCCESS;
}

static int init(bool progress_threads, bool mpi_threads)
{
    (void)progress_threads, (void)mpi_threads;
    priority = fits ? ferrule_osc_init(&services, named) : -1;
    return OMPI_SUCCESS;
}

static int finalize(void)
{
    if (priority >= 0)
        ferrule_osc_finalize();
    priority = -1;
    return OMPI_SUCCESS;
}

static int query(ompi_win_t *win, void **base, size_t size, unit_t unit, ompi_communicator_t *comm,
                 opal_info_t *info, int flavor)
{
    (void)win, (void)base, (void)size, (void)unit, (void)comm, (void)info, (void)flavor;
    return priority;
}

/* MPI_Win_lock itself refuses a window with this flag. */
static INFO_TEXT *set_no_locks(opal_infosubscriber_t *object, INFO_TEXT *key, INFO_TEXT *value)
{
    (void)key;
    ompi_win_t *win = (ompi_win_t *)object;
    bool none = strcasecmp(value, "true") == 0;
    win->w_flags = (win->w_flags & ~OMPI_WIN_NO_LOCKS) | (none ? OMPI_WIN_NO_LOCKS : 0);
    return none ? "true" : "false";
}

static int select_window(ompi_win_t *win, void **base, size_t size, unit_t unit,
                         ompi_communicator_t *comm, opal_info_t *info, int flavor, int *model)
{
    FerruleWindowFacts facts = {
        .flavour = flavor,
        .rank = ompi_comm_rank(comm),
        .ranks = ompi_comm_size(comm),
        .base = flavor == MPI_WIN_FLAVOR_CREATE ? *base : NULL,
        .size = size,
        .unit = unit,
    };
    int found;
    opal_info_get_bool(info, "alloc_shared_noncontig", &facts.gaps, &found);
    facts.gaps &= found != 0;
#if OMPI_MAJOR_VERSION >= 5
    ompi_osc_base_set_memory_alignment(info, &facts.alignment);
#endif
    ompi_communicator_t *own;
    int status = ompi_comm_dup(comm, &own);
    if (status == OMPI_SUCCESS)
        status = ferrule_osc_select(win, own, &facts);
    if (status != OMPI_SUCCESS)
        return status;
    if (flavor != MPI_WIN_FLAVOR_DYNAMIC)
        *base = facts.base;
    *model = MPI_WIN_UNIFIED;
    opal_infosubscribe_subscribe(&win->super, "no_locks", "false", set_no_locks);
    return OMPI_SUCCESS;
}

ompi_osc_base_component_t mca_osc_ferrule_component = {
    .osc_version = {
        OSC_VERSION,
        .mca_component_name = NAME,
        MCA_BASE_MAKE_VERSION(component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION,
                              OMPI_RELEASE_VERSION),
        .mca_register_component_params = register_component,
        .mca_open_component = open_component,
    },
    .osc_init = init,
    .osc_query = query,
    .osc_select = select_window,
    .osc_finalize = finalize,
};
