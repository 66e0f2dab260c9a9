/* Open MPI's macros, inline functions and globals, as plain functions for the library. */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "layout.h"
#include "ompi/communicator/communicator.h"
#include "ompi/mca/hook/base/base.h"
#include "ompi/mca/pml/base/base.h"
#include "ompi/proc/proc.h"
#include "ompi/runtime/mpiruntime.h"
#include "ompi/runtime/params.h"
#include "opal/mca/base/mca_base_pvar.h"
#include "opal/mca/memory/base/base.h"
#include "opal/mca/patcher/base/base.h"
#include "opal/mca/patcher/patcher.h"
#include "opal/memoryhooks/memory.h"
#include "opal/runtime/opal_params.h"
#include "opal/runtime/opal_progress.h"
#include "opal/util/arch.h"
#include "opal/util/proc.h"

/* Data that only one series has is weak, so that the other can load a shim and be refused. */
#if OMPI_MAJOR_VERSION >= 5
#include "ompi/runtime/ompi_rte.h"
#include "opal/mca/pmix/pmix-internal.h"
#define GLOBAL_SCOPE PMIX_GLOBAL
#define JOB_SIZE opal_process_info.num_procs
#pragma weak opal_pmix_verbose_output
#pragma weak ompi_ftmpi_enabled
#else
#include "ompi/mca/rte/rte.h"
#include "opal/mca/pmix/pmix.h"
#define GLOBAL_SCOPE OPAL_PMIX_GLOBAL
#define JOB_SIZE ompi_process_info.num_procs
#pragma weak opal_pmix
#pragma weak opal_pmix_verbose_output
#pragma weak opal_value_t_class
#pragma weak orte_process_info
#endif

static opal_process_name_t to_opal(FerruleProcName name)
{
    return (opal_process_name_t){.jobid = name.job, .vpid = name.rank};
}

static FerruleProcName name_of(const void *proc)
{
    opal_process_name_t name = ((const opal_proc_t *)proc)->proc_name;
    return (FerruleProcName){.job = name.jobid, .rank = name.vpid};
}

static void *proc_of(FerruleProcName name)
{
    return opal_proc_for_name(to_opal(name));
}

static bool is_local(const void *proc)
{
    return OPAL_PROC_ON_LOCAL_NODE(((const opal_proc_t *)proc)->proc_flags);
}

static char *host_of(const void *proc)
{
    char *host = opal_get_proc_hostname(proc);
    return OMPI_MAJOR_VERSION >= 5 || host == NULL ? host : strdup(host);
}

static void **known_procs(size_t *count)
{
    return (void **)ompi_proc_get_allocated(count);
}

static FerruleProcess process(void)
{
    return (FerruleProcess){
        .name = name_of(opal_proc_local_get()),
        .architecture = opal_local_arch,
        .local_size = opal_process_info.num_local_peers + 1,
        .local_rank = opal_process_info.my_local_rank,
        .job_size = JOB_SIZE,
        .job_directory = opal_process_info.job_session_dir,
    };
}

static uint8_t param(const char *framework, const char *component, const char *name,
                     const char *initial, const char *help, char **storage)
{
    int index = mca_base_var_find(NULL, framework, component, name);
    if (index < 0) {
        const char *project = strcmp(framework, "btl") == 0 ? "opal" : "ompi";
        *storage = (char *)initial;
        index = mca_base_var_register(project, framework, component, name, help,
                                      MCA_BASE_VAR_TYPE_STRING, NULL, 0,
                                      MCA_BASE_VAR_FLAG_DWG | MCA_BASE_VAR_FLAG_SETTABLE,
                                      OPAL_INFO_LVL_4, MCA_BASE_VAR_SCOPE_LOCAL, storage);
    }
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    if (index < 0)
        *storage = NULL;
    else
        mca_base_var_get_value(index, NULL, &source, NULL);
    switch (source) {
    case MCA_BASE_VAR_SOURCE_DEFAULT:
        return 0;
    case MCA_BASE_VAR_SOURCE_FILE:
        return 1;
    case MCA_BASE_VAR_SOURCE_OVERRIDE:
        return 3;
    default:
        return 2;
    }
}

static const char *param_files(void)
{
    const char **files = NULL;
    int index = mca_base_var_find(NULL, "mca", "base", "param_files");
    return mca_base_var_get_value(index, &files, NULL, NULL) == OPAL_SUCCESS ? *files : NULL;
}

/* Open MPI reads the environment and its files only for a parameter that is registered. Without
 * btl/tcp, it is registered for the moment, with the type that btl/tcp may give it later. */
static char *btl_tcp_setting(const char *name, bool is_number)
{
    mca_base_var_storage_t own = {0};
    const mca_base_var_storage_t *value = NULL;
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    int index = mca_base_var_find(NULL, "btl", "tcp", name);
    bool is_loaded = index >= 0;
    if (!is_loaded)
        index = mca_base_var_register("opal", "btl", "tcp", name, NULL,
                                      is_number ? MCA_BASE_VAR_TYPE_INT : MCA_BASE_VAR_TYPE_STRING,
                                      NULL, 0, 0, OPAL_INFO_LVL_2, MCA_BASE_VAR_SCOPE_READONLY, &own);
    char number[16], *text = NULL;
    if (index >= 0 && mca_base_var_get_value(index, &value, &source, NULL) == OPAL_SUCCESS
        && source != MCA_BASE_VAR_SOURCE_DEFAULT) {
        if (is_number)
            snprintf(number, sizeof number, "%d", value->intval);
        if (is_number || value->stringval != NULL)
            text = strdup(is_number ? number : value->stringval);
    }
    if (!is_loaded && index >= 0)
        mca_base_var_deregister(index);
    return text;
}

static void counter(const void *component, const char *name, const char *help, uint64_t *value)
{
    mca_base_component_pvar_register(
        component, name, help, OPAL_INFO_LVL_4, MCA_BASE_PVAR_CLASS_COUNTER,
        MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, NULL, MCA_BASE_VAR_BIND_NO_OBJECT,
        MCA_BASE_PVAR_FLAG_READONLY | MCA_BASE_PVAR_FLAG_CONTINUOUS, NULL, NULL, NULL, value);
}

static bool publish(const char *key, const uint8_t *record, size_t size)
{
    int status;
    OPAL_MODEX_SEND_STRING(status, GLOBAL_SCOPE, (char *)key, (void *)record, size);
    return status == 0;
}

static uint8_t *lookup(FerruleProcName peer, const char *key, size_t *size)
{
    opal_process_name_t name = to_opal(peer);
    uint8_t *record = NULL;
    int status;
    OPAL_MODEX_RECV_STRING(status, key, &name, &record, size);
    return status == 0 ? record : NULL;
}

static void set_progress(int (*hook)(void), bool on)
{
    if (on)
        opal_progress_register(hook);
    else
        opal_progress_unregister(hook);
}

static void progress(void)
{
    opal_progress();
}

static size_t convert(void *convertor, uint8_t **buffer, size_t size, bool packing)
{
    struct iovec iov = {.iov_base = *buffer, .iov_len = size};
    uint32_t count = 1;
    int status = packing ? opal_convertor_pack(convertor, &iov, &count, &size)
                         : opal_convertor_unpack(convertor, &iov, &count, &size);
    *buffer = iov.iov_base;
    return status < 0 ? SIZE_MAX : size;
}

static void set_bit(void *bitmap, int bit)
{
    opal_bitmap_set_bit(bitmap, bit);
}

static void released(void *start, size_t size, void *watcher, bool from_allocator)
{
    (void)from_allocator;
    ((void (*)(size_t, size_t))watcher)((size_t)start, size);
}

/* Takes the place of Open MPI's hook, which misses the pages that MREMAP_FIXED lands on. */
static void *remap(void *start, size_t size, size_t new_size, int flags, void *target)
{
    OPAL_PATCHER_BEGIN;
    opal_mem_hooks_release_hook(start, size, true);
    if (flags & MREMAP_FIXED)
        opal_mem_hooks_release_hook(target, new_size, true);
    else
        target = NULL;
    void *moved = (void *)syscall(SYS_mremap, start, size, new_size, flags, target);
    OPAL_PATCHER_END;
    return moved;
}

/* Open MPI hooks only brk. Where it links UCX, UCX's own hook on sbrk bypasses that, so that free
 * would shrink the heap unnoticed. */
static void *move_break(intptr_t increment)
{
    OPAL_PATCHER_BEGIN;
    uintptr_t old = syscall(SYS_brk, 0), wanted = old + increment;
    bool wraps = (wanted < old) != (increment < 0);
    if (wraps)
        errno = ENOMEM;
    bool failed = wraps || (increment != 0 && brk((void *)wanted) != 0);
    OPAL_PATCHER_END;
    return failed ? (void *)-1 : (void *)old;
}

/* Newer releases refuse to patch a function twice by name. Open MPI's own patch may be replaced;
 * one of another library's means that Open MPI has not placed all its hooks. */
static bool hook(const char *function, uintptr_t replacement)
{
    uintptr_t replaced, entry = (uintptr_t)dlsym(RTLD_DEFAULT, function);
    int status = opal_patcher->patch_symbol(function, replacement, &replaced);
    mca_patcher_base_patch_t *patch;
    if (status == OPAL_ERR_RESOURCE_BUSY && opal_patcher->patch_address)
        OPAL_LIST_FOREACH (patch, &opal_patcher->patch_list, mca_patcher_base_patch_t)
            if (patch->patch_orig == entry)
                return opal_patcher->patch_address(entry, replacement) == OPAL_SUCCESS;
    return status == OPAL_SUCCESS;
}

static bool watch_memory(void (*watcher)(size_t, size_t))
{
    const int needed = OPAL_MEMORY_FREE_SUPPORT | OPAL_MEMORY_MUNMAP_SUPPORT;
    if (opal_leave_pinned == 0 || mca_base_framework_open(&opal_memory_base_framework, 0) != 0
        || (opal_mem_hooks_support_level() & needed) != needed)
        return false;
    int status = opal_mem_hooks_register_release(released, (void *)watcher);
    if (status != OPAL_SUCCESS && status != OPAL_EXISTS)
        return false;
    return opal_patcher->patch_symbol && hook("mremap", (uintptr_t)remap)
        && hook("sbrk", (uintptr_t)move_break);
}

const mca_pml_base_component_t *shim_chosen_pml(void)
{
    opal_list_t *open = &ompi_pml_base_framework.framework_components;
    if (opal_list_get_size(open) != 1)
        return &mca_pml_base_selected_component;
    const mca_base_component_list_item_t *item = (const void *)opal_list_get_first(open);
    return (const void *)item->cli_component;
}

/* ob1 walks its lists without their lock. */
static void dump_matching(void)
{
    const char *pml = shim_chosen_pml()->pmlm_version.mca_component_name;
    if (!opal_using_threads() && strcmp(pml, "ob1") == 0 && MPI_COMM_WORLD->c_pml_comm != NULL)
        mca_pml.pml_dump(MPI_COMM_WORLD, 0);
}

/* A session ends without a fence. */
static bool holds_back_job(void)
{
    return ompi_mpi_state == OMPI_MPI_STATE_INIT_COMPLETED && !ompi_async_mpi_finalize;
}

static bool is_past_last_fence(void)
{
    return ompi_mpi_state == OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT
        && !ompi_async_mpi_finalize;
}

static bool is_set(const char *orte_flag)
{
    const bool *value = NULL;
    int index = mca_base_var_find("orte", "orte", NULL, orte_flag);
    return mca_base_var_get_value(index, &value, NULL, NULL) == OPAL_SUCCESS && *value;
}

/* The launcher of Open MPI 5 keeps this to itself. */
static bool launcher_lets_ranks_go(void)
{
    return is_set("allowed_exit_without_sync") || is_set("enable_recovery");
}

static bool has_member(ompi_group_t *group, opal_process_name_t peer)
{
    for (int rank = 0; group != NULL && rank < group->grp_proc_count; rank++)
        if (opal_compare_proc(ompi_group_get_proc_name(group, rank), peer) == 0)
            return true;
    return false;
}

static bool is_connected(FerruleProcName peer)
{
    for (int index = 0; index < opal_pointer_array_get_size(&ompi_mpi_communicators); index++) {
        ompi_communicator_t *comm = opal_pointer_array_get_item(&ompi_mpi_communicators, index);
        /* While ranks agree on an index, a marker or their parent holds it. */
        if ((uintptr_t)comm > 1
            && (has_member(comm->c_local_group, to_opal(peer))
                || has_member(comm->c_remote_group, to_opal(peer))))
            return true;
    }
    return false;
}

static bool outlives_peers(void)
{
#if OMPI_MAJOR_VERSION >= 5 && OPAL_ENABLE_FT_MPI
    if (ompi_ftmpi_enabled)
        return true;
#endif
    return OMPI_MAJOR_VERSION >= 5
        && ompi_mpi_state >= OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT;
}

static void at_finalize(void (*call)(void))
{
    static ompi_hook_base_component_t finalizing;
    finalizing.hookm_mpi_finalize_top = call;
    ompi_hook_base_register_callbacks(&finalizing);
}

static bool spread(const double *own, size_t count, FerruleSpread *all)
{
    struct {
        double value;
        int rank;
    } pairs[count], least[count], most[count];
    double sums[count];
    for (size_t i = 0; i < count; i++)
        pairs[i].value = own[i], pairs[i].rank = ompi_comm_rank(MPI_COMM_WORLD);
    const mca_coll_base_comm_coll_t *coll = MPI_COMM_WORLD->c_coll;
#define REDUCE(from, to, type, op)                                                                 \
    coll->coll_reduce(from, to, count, type, op, 0, MPI_COMM_WORLD, coll->coll_reduce_module)
    if (REDUCE(own, sums, MPI_DOUBLE, MPI_SUM) || REDUCE(pairs, least, MPI_DOUBLE_INT, MPI_MINLOC)
        || REDUCE(pairs, most, MPI_DOUBLE_INT, MPI_MAXLOC))
        return false;
    for (size_t i = 0; i < count && ompi_comm_rank(MPI_COMM_WORLD) == 0; i++)
        all[i] = (FerruleSpread){sums[i], least[i].value, most[i].value, least[i].rank, most[i].rank};
    return true;
}

static void end_job(void)
{
    ompi_rte_abort(1, NULL);
}

const FerruleShim *shim_services(void)
{
    static FerruleShim services = {
        .triggers = mca_btl_base_active_message_trigger,
        .basic_types = (const void *const *)opal_datatype_basicDatatypes,
        .uses_threads = &opal_uses_threads,
        .process = process,
        .name_of = name_of,
        .proc_of = proc_of,
        .is_local = is_local,
        .host_of = host_of,
        .known_procs = known_procs,
        .param = param,
        .param_files = param_files,
        .btl_tcp_setting = btl_tcp_setting,
        .counter = counter,
        .publish = publish,
        .lookup = lookup,
        .set_progress = set_progress,
        .progress = progress,
        .convert = convert,
        .set_bit = set_bit,
        .watch_memory = watch_memory,
        .dump_matching = dump_matching,
        .guard_cancels = shim_guard_cancels,
        .holds_back_job = holds_back_job,
        .is_past_last_fence = is_past_last_fence,
        .launcher_lets_ranks_go = launcher_lets_ranks_go,
        .is_connected = is_connected,
        .outlives_peers = outlives_peers,
        .at_finalize = at_finalize,
        .spread = spread,
        .end_job = end_job,
    };
    services.devices = shim_devices();
    uint64_t stamp = 0;
#define FOLD(name, value) stamp = stamp * 31 + (uint64_t)(value);
    LAYOUT_ROWS(FOLD)
    services.stamp = stamp * 31 + sizeof services;
    return &services;
}
