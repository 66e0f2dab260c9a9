/* Posts and polls, which go through a context's table, and the queues that have no locks. */
#include "adapter.h"

#include <sys/eventfd.h>

#define OWN(object) (opening_of((object)->context))

/* Marks the stand-ins for protection domains. */
enum { STAND_IN = 0x7ead };
struct stand_in {
    struct ibv_pd domain, *real;
};

static struct ibv_ah *_Atomic lossy[64];

void lose_datagrams_to(struct ibv_ah *handle, bool lose)
{
    for (size_t at = 0; at < sizeof lossy / sizeof *lossy; at++)
        if (atomic_compare_exchange_strong(&lossy[at], &(struct ibv_ah *){lose ? NULL : handle}, lose ? handle : NULL) && lose)
            return;
}

static bool is_lossy(struct ibv_ah *handle)
{
    for (size_t at = 0; at < sizeof lossy / sizeof *lossy; at++)
        if (lossy[at] == handle)
            return true;
    return false;
}

/* Changes a request as the device would take it, or returns why it would not. */
static int impose(struct ibv_qp *qp, struct ibv_send_wr *request)
{
    struct port *port = OWN(qp)->port;
    unsigned len = request->num_sge ? request->sg_list->length : 0;
    bool is_atomic =
        request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || request->opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
    if (profile.excess == ECHOES)
        request->send_flags &= ~IBV_SEND_INLINE;
    if ((profile.name && request->send_flags & IBV_SEND_INLINE && len > profile.inline_bytes) ||
        (profile.is_efa && !(request->send_flags & IBV_SEND_SIGNALED)) || (profile.no_atomics && is_atomic))
        return EINVAL;
    if (profile.swaps_atomics && is_atomic)
        request->wr.atomic.compare_add = __builtin_bswap64(request->wr.atomic.compare_add);
    if (qp->qp_type == IBV_QPT_UD && is_lossy(request->wr.ud.ah))
        request->wr.ud.remote_qpn = NOWHERE;
    port->sends += request->opcode == IBV_WR_SEND;
    port->writes += request->opcode == IBV_WR_RDMA_WRITE;
    port->reads += request->opcode == IBV_WR_RDMA_READ;
    port->bytes_read += request->opcode == IBV_WR_RDMA_READ ? len : 0;
    return 0;
}

static void raise_event(struct ibv_qp *qp, int kind)
{
    struct ibv_async_event *event = &OWN(qp)->event;
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = kind};
    if (kind == IBV_EVENT_QP_FATAL)
        event->element.qp = qp;
    eventfd_write(qp->context->async_fd, 1);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
    struct ibv_send_wr copies[64], *copy = copies, *refused;
    *bad = chain;
    if (fails("ibv_post_send"))
        return errno;
    for (; chain; chain = chain->next, copy++) {
        *copy = *chain;
        copy->next = chain->next ? copy + 1 : NULL;
        if (impose(qp, copy))
            return EINVAL;
    }
    int code = OWN(qp)->real.post_send(qp, copies, &refused), kind = event_due();
    if (kind >= 0)
        raise_event(qp, kind);
    return code;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
    return fails("ibv_post_recv") ? errno : OWN(qp)->real.post_recv(qp, chain, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *chain, struct ibv_recv_wr **bad)
{
    return fails("ibv_post_srq_recv") ? errno : OWN(srq)->real.post_srq_recv(srq, chain, bad);
}

static int req_notify_cq(struct ibv_cq *cq, int solicited)
{
    return fails("ibv_req_notify_cq") ? errno : OWN(cq)->real.req_notify_cq(cq, solicited);
}

/* The context of a queue without a lock. */
struct unlocked {
    atomic_bool is_in_use;
    struct ibv_wc entry;
};
#define UNLOCKED(cq) ((struct unlocked *)(cq)->cq_context)

void enter_queue(struct ibv_cq *cq)
{
    if (UNLOCKED(cq) && atomic_exchange(&UNLOCKED(cq)->is_in_use, true))
        fputs("adapter: two threads use a completion queue that has no lock\n", stderr), abort();
}

void leave_queue(struct ibv_cq *cq)
{
    if (UNLOCKED(cq))
        UNLOCKED(cq)->is_in_use = false;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *done)
{
    if (fails("ibv_poll_cq"))
        return -errno;
    int count = OWN(cq)->real.poll_cq(cq, room, done);
    if (profile.is_efa && count > 1 && done[0].opcode == IBV_WC_SEND) {
        struct ibv_wc first = done[0];
        done[0] = done[count - 1], done[count - 1] = first;
    }
    return count;
}

/* Soft-RoCE's own extended poll, in rdma-core 44, goes wrong when it is ended after ENOENT. */
static int next_poll(struct ibv_cq_ex *cq)
{
    struct ibv_wc *entry = &UNLOCKED(cq)->entry;
    int count = poll_cq((void *)cq, 1, entry);
    cq->wr_id = entry->wr_id, cq->status = entry->status;
    return count == 0 ? ENOENT : count < 0 ? -count : 0;
}

static void end_poll(struct ibv_cq_ex *cq)
{
    leave_queue((void *)cq);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
    enter_queue((void *)cq);
    int code = attr->comp_mask ? EINVAL : next_poll(cq);
    if (code)
        end_poll(cq);
    return code;
}

static uint32_t read_byte_len(struct ibv_cq_ex *cq)
{
    return UNLOCKED(cq)->entry.byte_len;
}

static uint32_t read_qp_num(struct ibv_cq_ex *cq)
{
    return UNLOCKED(cq)->entry.qp_num;
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
    struct ibv_cq_init_attr_ex plain = {.cqe = attr->cqe};
    struct ibv_cq_ex *cq =
        fails("ibv_create_cq_ex") ? NULL : MAKE(context, opening_of(context)->create_cq_ex(context, &plain));
    if (cq) {
        cq->cq_context = calloc(1, sizeof(struct unlocked));
        cq->start_poll = start_poll, cq->next_poll = next_poll, cq->end_poll = end_poll;
        cq->read_byte_len = attr->wc_flags & IBV_WC_EX_WITH_BYTE_LEN ? read_byte_len : NULL;
        cq->read_qp_num = attr->wc_flags & IBV_WC_EX_WITH_QP_NUM ? read_qp_num : NULL;
    }
    return cq;
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
    struct ibv_td *made = attr->comp_mask || fails("ibv_alloc_td") ? NULL : malloc(sizeof *made);
    if (made)
        made->context = context;
    return made;
}

static int dealloc_td(struct ibv_td *thread)
{
    free(thread);
    return 0;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context, struct ibv_parent_domain_init_attr *attr)
{
    struct stand_in *made = fails("ibv_alloc_parent_domain") ? NULL : malloc(sizeof *made);
    if (made)
        *made = (struct stand_in){{context, STAND_IN}, attr->pd};
    return (void *)made;
}

struct ibv_pd *real_domain(struct ibv_pd *domain)
{
    return domain->handle == STAND_IN ? ((struct stand_in *)domain)->real : domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain)
{
    return domain->handle == STAND_IN ? (free(domain), 0) : REAL(ibv_dealloc_pd)(domain);
}

void take_over_queues(struct opening *opening)
{
    struct ibv_context_ops *calls = &opening->context->ops;
    struct verbs_context *newer = verbs_get_ctx(opening->context);
    calls->post_send = post_send, calls->post_recv = post_recv, calls->post_srq_recv = post_srq_recv;
    calls->poll_cq = poll_cq, calls->req_notify_cq = req_notify_cq;
    if (profile.unlocks) {
        opening->create_cq_ex = newer->create_cq_ex, newer->create_cq_ex = create_cq_ex;
        newer->alloc_td = alloc_td, newer->dealloc_td = dealloc_td;
        newer->alloc_parent_domain = alloc_parent_domain;
    }
}
