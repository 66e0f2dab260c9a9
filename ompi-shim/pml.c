/* The PML's table and Open MPI's requests, for the calls that the MTL takes ahead of pml/cm. */

/* ompi_request_wait_completion lends a local variable to the request. On aarch64, GCC cannot see
 * that it is taken back. */
#if __GNUC__ >= 12 && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wdangling-pointer"
#endif

#include "shim.h"

#include <string.h>

#include "ompi/communicator/communicator.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/request/request.h"
#if OMPI_MAJOR_VERSION >= 5
#include "opal/mca/accelerator/base/base.h"
/* Weak for the same reason as in host.c. */
#pragma weak ompi_ftmpi_enabled
#pragma weak ompi_ftmpi_output_handle
#pragma weak opal_accelerator_base_selected_component
#pragma weak opal_threads_base_wait_sync_list
#pragma weak opal_threads_pthreads_yield_fn
#endif

/* Whether any buffer can be copied as it is, with no convertor. */
static bool memory_is_plain(void)
{
#if OMPI_MAJOR_VERSION >= 5
    const char *name = opal_accelerator_base_selected_component.base_version.mca_component_name;
    return !OPAL_ENABLE_HETEROGENEOUS_SUPPORT && strcmp(name, "null") == 0;
#else
    return !OPAL_ENABLE_HETEROGENEOUS_SUPPORT && !OPAL_CUDA_SUPPORT;
#endif
}

/* A PML that wraps cm, such as monitoring, may bear cm's name but has another init function. */
static bool cm_is_bare(void)
{
    const mca_pml_base_component_t *chosen = shim_chosen_pml();
    return chosen != &mca_pml_base_selected_component
        && strcmp(chosen->pmlm_version.mca_component_name, "cm") == 0
        && chosen->pmlm_init == mca_pml_base_selected_component.pmlm_init;
}

static const FerrulePmlEntries *cm_entries(void)
{
    static FerrulePmlEntries cm;
    cm = (FerrulePmlEntries){
        .send = (void *)mca_pml.pml_send,
        .isend = (void *)mca_pml.pml_isend,
        .recv = (void *)mca_pml.pml_recv,
        .irecv = (void *)mca_pml.pml_irecv,
    };
    return memory_is_plain() && cm_is_bare() ? &cm : NULL;
}

static void set_entries(const FerrulePmlEntries *entries)
{
    mca_pml.pml_send = (void *)entries->send;
    mca_pml.pml_isend = (void *)entries->isend;
    mca_pml.pml_recv = (void *)entries->recv;
    mca_pml.pml_irecv = (void *)entries->irecv;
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

const FerrulePmlShim shim_pml = {
    .cm_entries = cm_entries,
    .set_entries = set_entries,
    .finished = &ompi_request_empty,
    .no_request = MPI_REQUEST_NULL,
    .yields = &opal_progress_yield_when_idle,
    .construct = construct,
    .complete = complete,
    .wait = await,
    .retire = retire,
};
