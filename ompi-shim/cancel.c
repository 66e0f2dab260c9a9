/* Routes the cancelling of pml/ob1's receives through the library; src/btl/cancel.rs says why. */
#include "shim.h"

#include <string.h>

#include "ompi/mca/pml/base/pml_base_request.h"

static FerruleCancelGuard guard;
static ompi_request_cancel_fn_t ob1_cancel;

static int unguarded(void *request, int complete)
{
    return ob1_cancel(request, complete);
}

static int guarded(ompi_request_t *request, int complete)
{
    return guard(unguarded, request, complete);
}

/* ob1 sets the entry when it constructs a request, and never again. */
static int reroute(opal_free_list_item_t *item, void *context)
{
    (void)context;
    ompi_request_t *request = (ompi_request_t *)item;
    ob1_cancel = request->req_cancel;
    request->req_cancel = guarded;
    return OPAL_SUCCESS;
}

void shim_guard_cancels(FerruleCancelGuard with)
{
    opal_free_list_t *receives = &mca_pml_base_recv_requests;
    if (strcmp(shim_chosen_pml()->pmlm_version.mca_component_name, "ob1") != 0
        || receives->item_init != NULL)
        return;
    guard = with;
    receives->item_init = reroute;
    opal_lifo_t *spare = &receives->super;
    for (opal_list_item_t *item = (opal_list_item_t *)spare->opal_lifo_head.data.item;
         item != &spare->opal_lifo_ghost; item = (opal_list_item_t *)item->opal_list_next)
        reroute((opal_free_list_item_t *)item, NULL);
}
