/* What the shims share. Each shim carries its own hidden copy. */
#ifndef FERRULE_SHIM_H
#define FERRULE_SHIM_H

#include "ompi_config.h"

#include "ompi/mca/pml/pml.h"
#include "opal/mca/base/mca_base_framework.h"

#include "ferrule.h"

#define STRING_(name) #name
#define STRING(name) STRING_(name)

/* Open MPI's services, as the library calls them. */
const FerruleShim *shim_services(void);

/* Its services for device memory, or NULL if it has none. */
const FerruleDeviceShim *shim_devices(void);

/* The PML that won. It alone stays open, while one that wraps it, such as monitoring, takes its
 * place as the selected component. */
const mca_pml_base_component_t *shim_chosen_pml(void);

/* The service guard_cancels. */
void shim_guard_cancels(FerruleCancelGuard guard);

/* What the PML and the MTL need for matched messages. */
extern const FerruleMessageShim shim_messages;

/* Whether a selection of components, which may be NULL, names none, or names this one. */
bool shim_names_none(const char *list);
bool shim_names(const char *list, const char *component);

/* Whether the user's selection for the framework names the component. */
bool shim_is_named(const mca_base_framework_t *framework, const char *component);

/* Whether this build fits the running Open MPI and the library. If so, the library can now call
 * Open MPI. If not, nothing else of Open MPI or the library may be used. */
bool shim_attach(void);

/* Whether a class has this size in the running Open MPI. If not, that is the misfit. */
bool shim_same_size(const opal_class_t *class, size_t size);

/* Tells the user why shim_attach failed. */
void shim_explain_misfit(const char *component);

#endif
