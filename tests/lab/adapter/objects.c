/* Devices, their attributes, and the making of what lives on them. Only Ferrule's calls are changed. */
#include "adapter.h"

#include <rdma/rdma_cma.h>
#include <sys/eventfd.h>

#undef ibv_query_port
#undef ibv_get_device_list

/* Soft-RoCE's GID with the IPv4 address. */
enum { REAL_GID = 1 };

static struct opening openings[64];

static bool is_ferrule(void *caller)
{
    Dl_info info;
    return dladdr(caller, &info) && strstr(info.dli_fname, "libferrule");
}
#define FAILS(call) (is_ferrule(__builtin_return_address(0)) && fails(call))
#define REFUSE(code) (errno = code, NULL)

struct opening *opening_of(struct ibv_context *context)
{
    for (size_t at = 0; at < sizeof openings / sizeof *openings; at++)
        if (openings[at].context == context)
            return &openings[at];
    return NULL;
}

void swap_events(struct ibv_context *context)
{
    struct opening *opening = opening_of(context);
    int other = context->async_fd;
    if (opening && raises_events())
        context->async_fd = opening->other_events, opening->other_events = other;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    if (!is_ferrule(__builtin_return_address(0)))
        return REAL(ibv_get_device_list)(count);
    return fails(__func__) ? NULL : list_ports(REAL(ibv_get_device_list)(count), count);
}

void ibv_free_device_list(struct ibv_device **list)
{
    port_of(*list) ? free(list) : REAL(ibv_free_device_list)(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct port *port = port_of(device);
    if (!port)
        return REAL(ibv_open_device)(device);
    struct ibv_context *context = fails(__func__) ? NULL : REAL(ibv_open_device)(port->real);
    if (context) {
        struct opening *opening = opening_of(NULL);
        *opening = (struct opening){context, port, context->ops, .other_events = eventfd(0, EFD_CLOEXEC)};
        swap_events(context);
        take_over_queues(opening);
    }
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    struct opening *opening = opening_of(context);
    swap_events(context);
    if (opening)
        close(opening->other_events), opening->context = NULL;
    return REAL(ibv_close_device)(context);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    eventfd_t count;
    if (!raises_events() || !opening_of(context))
        return REAL(ibv_get_async_event)(context, event);
    int code = eventfd_read(context->async_fd, &count);
    *event = opening_of(context)->event;
    return code;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (!raises_events())
        REAL(ibv_ack_async_event)(event);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    int code = FAILS(__func__) ? errno : REAL(ibv_query_device)(context, attr);
    if (code || !profile.name || !opening_of(context))
        return code;
    attr->max_sge = profile.send_entries;
    attr->max_qp = profile.max_qp ?: attr->max_qp;
    attr->max_res_rd_atom = profile.read_pool ?: attr->max_res_rd_atom;
    if (profile.max_qp_wr)
        attr->max_cqe = attr->max_qp_wr = profile.max_qp_wr;
    if (profile.no_srq)
        attr->max_srq = attr->max_srq_wr = 0;
    if (profile.no_atomics)
        attr->atomic_cap = IBV_ATOMIC_NONE;
    if (profile.is_efa)
        attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = attr->max_res_rd_atom = 0;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *out)
{
    static const struct { int gigabits, width, speed; } RATES[] = {
        {10, 1, 8}, {25, 1, 32}, {40, 2, 8}, {100, 2, 32}, {200, 2, 64}, {400, 2, 128}};
    int code = FAILS(__func__) ? errno : REAL(ibv_query_port)(context, number, out);
    if (code || !opening_of(context))
        return code;
    struct port *port = opening_of(context)->port;
    struct ibv_port_attr *attr = (void *)out;
    for (size_t at = 0; at < sizeof RATES / sizeof *RATES; at++)
        if (RATES[at].gigabits == port->speed)
            attr->active_width = RATES[at].width, attr->active_speed = RATES[at].speed;
    if (port->lid || profile.is_efa) {
        attr->link_layer = port->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_UNSPECIFIED;
        attr->lid = port->lid, attr->sm_lid = port->manager;
        attr->gid_tbl_len = 1, attr->flags = 0;
    }
    if (profile.is_mana)
        attr->max_msg_sz = 0;
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t number, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    struct port *port = opening_of(context) ? opening_of(context)->port : NULL;
    if (FAILS("ibv_query_gid_ex"))
        return errno;
    if (!port || !(port->lid || profile.is_efa))
        return REAL(_ibv_query_gid_ex)(context, number, index, entry, flags, size);
    int code = REAL(_ibv_query_gid_ex)(context, number, REAL_GID, entry, flags, size);
    *entry = (struct ibv_gid_entry){.gid = entry->gid, .port_num = number, .gid_type = IBV_GID_TYPE_IB};
    if (port->lid)
        entry->gid = (union ibv_gid){.raw = {0xfe, 0x80, [7] = port->prefix, [14] = port->lid >> 8, port->lid}};
    return code;
}

/* Makes an address into Soft-RoCE's, and says whether it is on the port's fabric. */
static bool translate(struct port *port, struct ibv_ah_attr *to)
{
    port->class = to->grh.traffic_class;
    bool is_there = !port->lid || to->dlid / 256 == port->lid / 256;
    if (port->lid) {
        to->grh.dgid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 10, 77, 0, 1 + to->dlid % 2}};
        to->dlid = 0;
    }
    if (port->lid || profile.is_efa)
        to->is_global = 1, to->grh.sgid_index = REAL_GID, to->grh.hop_limit = 64;
    return is_there;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *attr)
{
    if (!opening_of(domain->context))
        return REAL(ibv_create_ah)(domain, attr);
    if (fails(__func__) || (profile.is_efa && !attr->grh.dgid.global.interface_id))
        return REFUSE(EINVAL);
    struct ibv_ah_attr to = *attr;
    bool is_there = translate(opening_of(domain->context)->port, &to);
    struct ibv_ah *handle = REAL(ibv_create_ah)(domain, &to);
    if (handle)
        lose_datagrams_to(handle, !is_there);
    return handle;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attr)
{
    if (!opening_of(domain->context))
        return REAL(ibv_create_qp)(domain, attr);
    struct port *port = opening_of(domain->context)->port;
    unsigned asked = attr->cap.max_inline_data;
    if (fails(__func__))
        return NULL;
    if (attr->qp_type == IBV_QPT_UD ? profile.no_ud : profile.is_efa)
        return REFUSE(EOPNOTSUPP);
    if (profile.name && asked > profile.inline_bytes && profile.excess <= LACKS_MEMORY)
        return REFUSE(profile.excess == REFUSES ? EINVAL : ENOMEM);
    if (profile.name && ((int)attr->cap.max_send_sge > profile.send_entries ||
                         (int)attr->cap.max_recv_sge > profile.receive_entries))
        return REFUSE(EINVAL);
    if (profile.max_qp_wr && (int)attr->cap.max_send_wr > profile.max_qp_wr)
        return REFUSE(EINVAL);
    if (profile.max_qp && port->queue_pairs >= profile.max_qp)
        return REFUSE(ENOMEM);
    struct ibv_qp *qp = MAKE(domain->context, REAL(ibv_create_qp)(real_domain(domain), attr));
    if (qp && profile.name)
        attr->cap.max_inline_data = profile.excess == ECHOES ? asked : profile.inline_bytes;
    port->queue_pairs += !!qp;
    port->unlocked += qp && real_domain(domain) != domain;
    return qp;
}

/* The reads that each queue pair has taken from the pool, by the low bits of its number. */
static atomic_int served[1024];

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (!opening_of(qp->context))
        return REAL(ibv_modify_qp)(qp, attr, mask);
    struct port *port = opening_of(qp->context)->port;
    struct ibv_qp_attr changed = *attr;
    if (fails(__func__))
        return errno;
    if (mask & IBV_QP_AV && !translate(port, &changed.ah_attr))
        changed.dest_qp_num = NOWHERE;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC && profile.read_pool) {
        if (port->serving + attr->max_dest_rd_atomic > profile.read_pool)
            return ENOMEM;
        port->serving += served[qp->qp_num % 1024] = attr->max_dest_rd_atomic;
    }
    return REAL(ibv_modify_qp)(qp, &changed, mask);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    if (!opening_of(qp->context))
        return REAL(ibv_destroy_qp)(qp);
    struct port *port = opening_of(qp->context)->port;
    struct ibv_cq *cq = qp->send_cq;
    port->queue_pairs--;
    port->serving -= atomic_exchange(&served[qp->qp_num % 1024], 0);
    /* Drivers take the queue pair's entries out of its completion queue. */
    enter_queue(cq);
    int code = REAL(ibv_destroy_qp)(qp);
    leave_queue(cq);
    return code;
}

int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    return profile.writes_in_order || REAL(ibv_query_qp_data_in_order)(qp, opcode, flags);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t len, uint64_t iova, unsigned access)
{
    struct opening *opening = opening_of(domain->context);
    if (opening && fails("ibv_reg_mr"))
        return NULL;
    if (opening)
        ++*(access & IBV_ACCESS_RELAXED_ORDERING ? &opening->port->relaxed : &opening->port->strict);
    return REAL(ibv_reg_mr_iova2)(domain, start, len, iova, access);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *own,
                             struct ibv_comp_channel *channel, int vector)
{
    if (FAILS(__func__) || (profile.max_qp_wr && entries > profile.max_qp_wr))
        return REFUSE(EINVAL);
    return MAKE(context, REAL(ibv_create_cq)(context, entries, own, channel, vector));
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *attr)
{
    if (FAILS(__func__) || profile.no_srq)
        return REFUSE(EOPNOTSUPP);
    return MAKE(domain->context, REAL(ibv_create_srq)(domain, attr));
}

/* The calls that can only be made to fail. */
#define FALLIBLE(type, name, failure, parameters, ...) \
    type name parameters { return FAILS(#name) ? failure : REAL(name)(__VA_ARGS__); }

FALLIBLE(struct ibv_pd *, ibv_alloc_pd, NULL, (struct ibv_context *a), a)
FALLIBLE(struct ibv_comp_channel *, ibv_create_comp_channel, NULL, (struct ibv_context *a), a)
FALLIBLE(int, ibv_modify_srq, errno, (struct ibv_srq *a, struct ibv_srq_attr *b, int c), a, b, c)
FALLIBLE(int, ibv_query_pkey, -1, (struct ibv_context *a, uint8_t b, int c, __be16 *d), a, b, c, d)
FALLIBLE(struct rdma_event_channel *, rdma_create_event_channel, NULL, (void))
FALLIBLE(int, rdma_create_id, -1,
         (struct rdma_event_channel *a, struct rdma_cm_id **b, void *c, enum rdma_port_space d), a, b, c, d)
FALLIBLE(int, rdma_bind_addr, -1, (struct rdma_cm_id *a, struct sockaddr *b), a, b)
FALLIBLE(int, rdma_listen, -1, (struct rdma_cm_id *a, int b), a, b)
FALLIBLE(int, rdma_resolve_addr, -1, (struct rdma_cm_id *a, struct sockaddr *b, struct sockaddr *c, int d), a, b, c, d)
FALLIBLE(int, rdma_resolve_route, -1, (struct rdma_cm_id *a, int b), a, b)
FALLIBLE(int, rdma_init_qp_attr, -1, (struct rdma_cm_id *a, struct ibv_qp_attr *b, int *c), a, b, c)
FALLIBLE(int, rdma_connect, -1, (struct rdma_cm_id *a, struct rdma_conn_param *b), a, b)
FALLIBLE(int, rdma_accept, -1, (struct rdma_cm_id *a, struct rdma_conn_param *b), a, b)
FALLIBLE(int, rdma_establish, -1, (struct rdma_cm_id *a), a)
FALLIBLE(int, rdma_get_cm_event, -1, (struct rdma_event_channel *a, struct rdma_cm_event **b), a, b)
