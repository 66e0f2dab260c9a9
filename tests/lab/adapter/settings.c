/* The profiles, and what the environment asks for. docs/adapters.md says where the figures are from. */
#include "adapter.h"

#include <fcntl.h>
#include <sys/stat.h>

static const struct profile PROFILES[] = {
    {"mlx5", 512, REFUSES, 30, 30, .writes_in_order = true, .unlocks = true},
    {"bnxt_re", 96, LACKS_MEMORY, 6, 6, .no_atomics = true},
    {"irdma", 48, REFUSES, 3, 3, .no_srq = true, .no_atomics = true},
    {"cxgb4", 280, REFUSES, 4, 4, .read_pool = 48, .no_srq = true, .no_atomics = true, .no_ud = true},
    {"efa", 32, REFUSES, 2, 2, .max_qp = 256, .no_srq = true, .no_atomics = true, .is_efa = true},
    {"hfi1", 0, ANSWERS_ITS_OWN, 96, 96, .max_qp = 32768},
    {"mana", 0, ECHOES, 2, 2, .max_qp_wr = 1024, .no_srq = true, .no_atomics = true, .no_ud = true,
     .is_mana = true},
    {"erdma", 96, REFUSES, 6, 1, .no_srq = true, .no_atomics = true, .no_ud = true},
    /* No product: an adapter whose atomics take words in the network's byte order. */
    {"big-endian", 512, REFUSES, 30, 30, .swaps_atomics = true},
};

struct profile profile;
static struct port ports[16];
static int port_count;
static bool is_made_up;
static atomic_bool has_started;

__attribute__((constructor)) static void choose_profile(void)
{
    const char *name = getenv("ADAPTER");
    for (size_t at = 0; name && at < sizeof PROFILES / sizeof *PROFILES; at++)
        if (!strcmp(name, PROFILES[at].name))
            profile = PROFILES[at];
    if (name && !profile.name)
        fprintf(stderr, "adapter: no profile is called %s\n", name), abort();
}

int MPI_Init(int *argc, char ***argv)
{
    int code = REAL(MPI_Init)(argc, argv);
    has_started = true;
    return code;
}

/* Whether the occasion that `rule` counts has come, if it starts with `name`. */
static bool is_due(const char *rule, const char *name, atomic_int *seen, bool waits_for_start)
{
    size_t len = strlen(name);
    if (!rule || strncmp(rule, name, len) || rule[len] != ':')
        return false;
    if ((waits_for_start || strchr(rule, '@')) && !has_started)
        return false;
    int count = ++*seen, due = atoi(rule + len + 1);
    return count == due || (count > due && strchr(rule, '+'));
}

bool fails(const char *call)
{
    static atomic_int seen;
    static atomic_bool has_failed;
    if (!is_due(getenv("ADAPTER_FAIL"), call, &seen, false))
        return false;
    if (!atomic_exchange(&has_failed, true))
        close(creat("failed", 0600));
    errno = strstr(call, "query") ? EIO : EINVAL;
    return true;
}

bool raises_events(void)
{
    return getenv("ADAPTER_EVENT");
}

int event_due(void)
{
    static atomic_int seen;
    const char *rule = getenv("ADAPTER_EVENT");
    return is_due(rule, "device", &seen, true) ? IBV_EVENT_DEVICE_FATAL
         : is_due(rule, "port", &seen, true)   ? IBV_EVENT_PORT_ERR
         : is_due(rule, "cq", &seen, true)     ? IBV_EVENT_CQ_ERR
         : is_due(rule, "qp", &seen, true)     ? IBV_EVENT_QP_FATAL
                                               : -1;
}

static const char *value(const char *description, const char *key)
{
    const char *found = strstr(description, key);
    return found ? found + strlen(key) : "";
}

/* Puts a file into the port's stand-in for sysfs. */
static void publish(struct port *port, const char *file, const char *label, const char *text)
{
    char path[512];
    snprintf(path, sizeof path, "%s/%s", port->device.ibdev_path, file);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/')
        *slash = 0, mkdir(path, 0700);
    FILE *out = *text ? fopen(path, "we") : NULL;
    if (out)
        fprintf(out, "%s%.*s\n", label, (int)strcspn(text, " "), text), fclose(out);
}

static void make_up(struct port *port, const char *description, struct ibv_device **real)
{
    port->lid = atoi(value(description, " lid="));
    port->on = port->lid ? port->lid % 2 : atoi(value(description, " on="));
    port->speed = atoi(value(description, " speed="));
    port->prefix = atoi(value(description, " prefix="));
    port->manager = atoi(value(description, " manager="));
    for (; *real && !port->real; real++)
        if ((*real)->name[3] - '0' == port->on)
            port->real = *real;
    port->device = *port->real;
    sscanf(description, " %31s", port->device.name);
    snprintf(port->device.ibdev_path, sizeof port->device.ibdev_path, "/tmp/adapter.%d/%d", getpid(), port_count);
    publish(port, "device/local_cpulist", "", value(description, " cpus="));
    publish(port, "tc/1/traffic_class", "Global tclass=", value(description, " class="));
}

/* The first real list is kept for good, and so are its devices. */
struct ibv_device **list_ports(struct ibv_device **real, int *count)
{
    if (!port_count) {
        char *rest = strdup(getenv("ADAPTER_PORTS") ?: "");
        is_made_up = *rest;
        while (is_made_up && rest)
            make_up(&ports[port_count++], strsep(&rest, ";"), real);
        for (; !is_made_up && *real; real++)
            ports[port_count++] = (struct port){.device = **real, .real = *real};
        for (int at = 0; profile.is_efa && at < port_count; at++)
            ports[at].device.transport_type = IBV_TRANSPORT_UNSPECIFIED;
    }
    struct ibv_device **list = calloc(port_count + 1, sizeof *list);
    for (*count = 0; *count < port_count; ++*count)
        list[*count] = &ports[*count].device;
    return list;
}

struct port *port_of(struct ibv_device *device)
{
    for (int at = 0; at < port_count; at++)
        if (device == &ports[at].device)
            return &ports[at];
    return NULL;
}

__attribute__((destructor)) static void leave_counts(void)
{
    char name[32];
    snprintf(name, sizeof name, "adapter.%s", getenv("OMPI_COMM_WORLD_RANK") ?: "");
    FILE *out = port_count ? fopen(name, "we") : NULL;
    for (struct port *it = ports; out && it < ports + port_count; it++)
        fprintf(out, "%s sends=%ld writes=%ld reads=%ld bytes_read=%ld relaxed=%ld strict=%ld unlocked=%ld class=%ld\n",
                it->device.name, it->sends, it->writes, it->reads, it->bytes_read, it->relaxed, it->strict,
                it->unlocked, it->class);
    if (out)
        fclose(out);
}
