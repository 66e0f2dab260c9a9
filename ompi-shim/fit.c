/* Decides whether a component may run: it was named, and it was built for this Open MPI.
 * Open MPI's loader checks neither. This file uses only what is alike in every series. */
#include "shim.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ompi/communicator/communicator.h"
#include "ompi/proc/proc.h"
#include "ompi/request/request.h"
#include "ompi/win/win.h"
#include "opal/datatype/opal_convertor.h"
#include "opal/mca/btl/btl.h"

static char misfit[200];

bool shim_names_none(const char *list)
{
    return list == NULL || list[0] == '\0' || list[0] == '^';
}

bool shim_names(const char *list, const char *component)
{
    if (shim_names_none(list))
        return false;
    while (*list != '\0') {
        size_t length = strcspn(list, ",");
        if (length == strlen(component) && strncmp(list, component, length) == 0)
            return true;
        list += length + (list[length] == ',');
    }
    return false;
}

bool shim_is_named(const mca_base_framework_t *framework, const char *component)
{
    return shim_names(framework->framework_selection, component);
}

static bool same_series(void)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length, major = 0, minor = 0, release = 0;
    PMPI_Get_library_version(version, &length);
    sscanf(version, "Open MPI v%d.%d.%d", &major, &minor, &release);
    snprintf(misfit, sizeof misfit, "this is Open MPI %d.%d.%d", major, minor, release);
    /* 5.0.7 moved fields within ompi_communicator_t. */
    bool same_communicator = major != 5 || (release >= 7) == (OMPI_RELEASE_VERSION >= 7);
    return major == OMPI_MAJOR_VERSION && minor == OMPI_MINOR_VERSION && same_communicator;
}

bool shim_same_size(const opal_class_t *class, size_t size)
{
    snprintf(misfit, sizeof misfit, "%s has %zu bytes here and had %zu there", class->cls_name,
             class->cls_sizeof, size);
    return class->cls_sizeof == size;
}

#define SAME_SIZE(type) shim_same_size(OBJ_CLASS(type), sizeof(type))

bool shim_attach(void)
{
    if (!(same_series() && SAME_SIZE(opal_object_t) && SAME_SIZE(mca_btl_base_descriptor_t)
          && SAME_SIZE(opal_convertor_t) && SAME_SIZE(opal_datatype_t) && SAME_SIZE(opal_proc_t)
          && SAME_SIZE(ompi_request_t) && SAME_SIZE(ompi_communicator_t)
          && SAME_SIZE(ompi_win_t)))
        return false;
    snprintf(misfit, sizeof misfit, "the libferrule.so that was loaded is from another build");
    return ferrule_attach(shim_services());
}

/* Writes this shim's directory as a setting of make, unless it is Open MPI's own: only the others
 * get a modulefile. */
static void name_directory(char *setting, size_t size)
{
    Dl_info self;
    const char *end = dladdr(misfit, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (end == NULL)
        return;
    char modulefile[PATH_MAX];
    int length = (int)(end - self.dli_fname);
    snprintf(modulefile, sizeof modulefile, "%.*s/modulefile", length, self.dli_fname);
    if (access(modulefile, F_OK) == 0)
        snprintf(setting, size, " COMPONENT_DIR='%.*s'", length, self.dli_fname);
}

void shim_explain_misfit(const char *component)
{
    char directory[PATH_MAX] = "";
    name_directory(directory, sizeof directory);
    fprintf(stderr,
            "%s: not used: it was built for Open MPI %d.%d.%d, but %s. Rebuild it in Ferrule's "
            "source with: make install MPICC=\"$(command -v mpicc)\"%s\n",
            component, OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION, misfit,
            directory);
}
