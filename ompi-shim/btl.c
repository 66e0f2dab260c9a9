/* The component struct of one BTL, named by -DCOMPONENT. Its modules are Rust's. */
#include "shim.h"

#include <string.h>

#include "ompi/mca/hook/base/base.h"
#include "ompi/mca/mtl/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "opal/mca/btl/base/base.h"

#define NAME STRING(COMPONENT)
#define SYMBOL_(name) mca_btl_##name##_component
#define SYMBOL(name) SYMBOL_(name)

__attribute__((visibility("default"))) extern mca_btl_base_component_t SYMBOL(COMPONENT);

static bool fits, named;

/* The end of MPI_Init is the one moment that comes under every PML. */
static void started(int argc, char **argv, int requested, int *provided)
{
    (void)argc, (void)argv, (void)requested, (void)provided;
    const char *pml = shim_chosen_pml()->pmlm_version.mca_component_name;
    bool under_mtl = strcmp(pml, "cm") == 0 && ompi_mtl_base_selected_component != NULL;
    ferrule_btl_started(NAME, pml,
                        under_mtl ? ompi_mtl_base_selected_component->mtl_version.mca_component_name
                                  : "");
}

static ompi_hook_base_component_t hook = {.hookm_mpi_init_bottom = started};

static int register_component(void)
{
    fits = shim_attach();
    if (fits)
        ferrule_register(&SYMBOL(COMPONENT), NAME);
    return OPAL_SUCCESS;
}

/* 4.1 starts the BTLs before it has read the choice of PML. */
static bool pml_is_ferrule(void)
{
    static char *early;
    int index = mca_base_var_find("ompi", "pml", NULL, NULL);
    if (index < 0)
        index = mca_base_var_register("ompi", "pml", NULL, NULL, "The PMLs to choose from",
                                      MCA_BASE_VAR_TYPE_STRING, NULL, 0, MCA_BASE_VAR_FLAG_SETTABLE,
                                      OPAL_INFO_LVL_2, MCA_BASE_VAR_SCOPE_ALL_EQ, &early);
    const char **list = NULL;
    return mca_base_var_get_value(index, &list, NULL, NULL) == OPAL_SUCCESS
        && shim_names(*list, "ferrule");
}

static int open_component(void)
{
    named = shim_is_named(&opal_btl_base_framework, NAME);
    /* osc/rdma needs one BTL that reaches every rank, and on 4.1 complains without one even where it
     * loses. So unless the user chose BTLs, mx comes with the PML, and the others open nothing. */
    if (fits && strcmp(NAME, "mx") == 0 && mca_btl_base_include == NULL
        && shim_names_none(opal_btl_base_framework.framework_selection) && pml_is_ferrule()) {
        named = true;
        mca_btl_base_include = strdup("self,mx");
    }
    if (named && fits)
        ompi_hook_base_register_callbacks(&hook);
    else if (named)
        shim_explain_misfit(NAME);
    return OPAL_SUCCESS;
}

static int close_component(void)
{
    if (named && fits)
        ompi_hook_base_deregister_callbacks(&hook);
    return OPAL_SUCCESS;
}

static mca_btl_base_module_t **init(int *count, bool progress_threads, bool mpi_threads)
{
    (void)progress_threads;
    *count = 0;
    if (!named || !fits)
        return NULL;
    bool verbose = opal_btl_base_framework.framework_verbose > 0;
    return (mca_btl_base_module_t **)ferrule_btl_init(&SYMBOL(COMPONENT), NAME, mpi_threads,
                                                      verbose, count);
}

mca_btl_base_component_t SYMBOL(COMPONENT) = {
    .btl_version = {
        MCA_BTL_DEFAULT_VERSION(NAME),
        .mca_register_component_params = register_component,
        .mca_open_component = open_component,
        .mca_close_component = close_component,
    },
    .btl_init = init,
};
