/* Open MPI's communicators, requests and matched messages, for the PML and the MTL. */

/* ompi_request_wait_completion lends a local variable to the request. On aarch64, GCC cannot see
 * that it is taken back. */
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wdangling-pointer"
#endif

#include "shim.h"

#include "ompi/communicator/communicator.h"
#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/message/message.h"
#include "ompi/request/request.h"
#if OMPI_MAJOR_VERSION >= 5
/* Weak for the same reason as in host.c. */
#pragma weak ompi_ftmpi_enabled
#pragma weak ompi_ftmpi_output_handle
#pragma weak opal_threads_base_wait_sync_list
#pragma weak opal_threads_pthreads_yield_fn
#endif

/* A sum, so that both groups of an inter-communicator get the same. */
static uint64_t digest(ompi_group_t *group)
{
    uint64_t sum = 0;
    for (int rank = 0; rank < group->grp_proc_count; rank++) {
        opal_process_name_t name = ompi_group_get_proc_name(group, rank);
        uint64_t mixed = ((uint64_t)name.jobid << 32 | name.vpid) * 0x9e3779b97f4a7c15;
        mixed = (mixed ^ mixed >> 32) * 0xbf58476d1ce4e5b9;
        sum += mixed ^ mixed >> 32;
    }
    return sum;
}

static FerruleCommFacts facts(void *handle)
{
    ompi_communicator_t *comm = handle;
    return (FerruleCommFacts){
#if OMPI_MAJOR_VERSION >= 5
        .index = comm->c_index,
        .shared_index = OMPI_COMM_IS_GLOBAL_INDEX(comm) != 0,
        .extended_id = {comm->c_contextid.cid_base, comm->c_contextid.cid_sub.u64},
#else
        .index = comm->c_contextid,
        .shared_index = true,
#endif
        .members = digest(comm->c_local_group)
            + (OMPI_COMM_IS_INTER(comm) ? digest(comm->c_remote_group) : 0),
        .rank = comm->c_my_rank,
        .peers = comm->c_remote_group->grp_proc_count,
    };
}

static FerruleProcName peer(void *comm, int rank)
{
    opal_process_name_t name = ompi_comm_peer_lookup(comm, rank)->super.proc_name;
    return (FerruleProcName){.job = name.jobid, .rank = name.vpid};
}

static const char *name_of(void *comm)
{
    return ((ompi_communicator_t *)comm)->c_name;
}

static const char *collective_of(int tag)
{
#define NAMED(TAG, name) tag == MCA_COLL_BASE_TAG_##TAG ? "MPI_" name :
    return NAMED(ALLGATHER, "Allgather") NAMED(ALLGATHERV, "Allgatherv") NAMED(BCAST, "Bcast")
        NAMED(ALLREDUCE, "Allreduce") NAMED(ALLTOALL, "Alltoall") NAMED(ALLTOALLV, "Alltoallv")
        NAMED(ALLTOALLW, "Alltoallw") NAMED(BARRIER, "Barrier") NAMED(EXSCAN, "Exscan")
        NAMED(GATHER, "Gather") NAMED(GATHERV, "Gatherv") NAMED(REDUCE, "Reduce")
        NAMED(REDUCE_SCATTER, "Reduce_scatter") NAMED(SCAN, "Scan")
        NAMED(SCATTER, "Scatter") NAMED(SCATTERV, "Scatterv") "a collective";
}

static bool is_pending(void *handle)
{
    ompi_request_t *request = handle;
    return request->req_state == OMPI_REQUEST_ACTIVE && !REQUEST_COMPLETE(request);
}

static void *wrap_message(void *comm, int source, size_t length, void *content)
{
    ompi_message_t *message = ompi_message_alloc();
    if (message != NULL) {
        message->comm = comm;
        OBJ_RETAIN(message->comm);
        message->peer = source;
        message->count = length;
        message->req_ptr = content;
    }
    return message;
}

static void *unwrap_message(void *handle)
{
    ompi_message_t *message = handle;
    void *content = message->req_ptr;
    ompi_communicator_t *comm = message->comm;
    ompi_message_return(message);
    OBJ_RELEASE(comm);
    return content;
}

static void construct(void *handle)
{
    ompi_request_t *request = handle;
    OBJ_CONSTRUCT(request, ompi_request_t);
    request->req_type = OMPI_REQUEST_PML;
}

static void complete(void *request)
{
    ompi_request_complete(request, true);
}

static void await(void *request)
{
    ompi_request_wait_completion(request);
}

static void retire(void *handle)
{
    ompi_request_t *request = handle;
    OMPI_REQUEST_FINI(request);
    OBJ_RELEASE(request->req_mpi_object.comm);
}

static bool is_fault_tolerant(void)
{
#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
    return ompi_ftmpi_enabled;
#else
    return false;
#endif
}

const FerruleMessageShim shim_messages = {
    .facts = facts,
    .peer = peer,
    .name_of = name_of,
    .collective_of = collective_of,
    .no_message = MPI_MESSAGE_NULL,
    .wrap_message = wrap_message,
    .unwrap_message = unwrap_message,
    .finished = &ompi_request_empty,
    .no_request = MPI_REQUEST_NULL,
    .yields = &opal_progress_yield_when_idle,
    .construct = construct,
    .is_pending = is_pending,
    .complete = complete,
    .wait = await,
    .retire = retire,
    .is_fault_tolerant = is_fault_tolerant,
};
