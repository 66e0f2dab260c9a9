/* Stands in for Open MPI's own mtl/portals4: it has a parameter, and never offers to run. */
#include "ompi_config.h"

#include "ompi/mca/mtl/mtl.h"

extern mca_mtl_base_component_2_0_0_t mca_mtl_portals4_component;

static int register_component(void)
{
    static int priority = 10;
    mca_base_component_var_register(&mca_mtl_portals4_component.mtl_version, "priority", "Priority",
                                    MCA_BASE_VAR_TYPE_INT, NULL, 0, 0, OPAL_INFO_LVL_9,
                                    MCA_BASE_VAR_SCOPE_READONLY, &priority);
    return 0;
}

mca_mtl_base_component_2_0_0_t mca_mtl_portals4_component = {
    .mtl_version = {
        MCA_MTL_BASE_VERSION_2_0_0,
        .mca_component_name = "portals4",
        .mca_register_component_params = register_component,
    },
};
