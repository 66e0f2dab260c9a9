/* A system's portals4.h in terms that do not depend on it: the specification leaves constants and
 * layouts to each implementation. library.rs declares the same types and functions. */
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <portals4.h>

enum status { DONE, EMPTY, EVENTS_DROPPED, IN_USE, NO_SPACE, INVALID, FAILED };
enum portal { RECEIVE = 12, READ = 13, CONTROL = 14 };
enum queue { SENDS, RECEIVES, SIGNALS, QUEUES };
enum role { POSTED, BLOCK, HEADERS, EXPOSED, MAILBOX };
enum kind { PUT, PUT_OVERFLOW, SEARCH, SEND, ACK, REPLY, DISABLED, UNLINKED, FREED, OTHER };
enum fault { NONE, UNDELIVERABLE, DROPPED, PORTAL_DISABLED, FORBIDDEN, BAD_BUFFER };

struct facts {
    uint64_t physical, max_msg_size, max_entries, max_unexpected_headers;
};

/* A match entry, a search, a put or a get. */
struct request {
    void *start;
    uint64_t length, process, bits, ignore, header, offset, min_free, user;
};

struct event {
    void *start;
    uint64_t length, process, bits, header, offset, user;
    uint32_t kind, fault;
};

struct interface {
    ptl_handle_ni_t ni;
    ptl_handle_eq_t queues[QUEUES];
    ptl_handle_md_t memory;
    ptl_uid_t uid;
    bool logical;
};

_Static_assert(sizeof(ptl_handle_me_t) <= sizeof(uint64_t), "a handle travels as 64 bits");

static uint32_t status(int code)
{
    switch (code) {
    case PTL_OK: return DONE;
    case PTL_EQ_EMPTY: return EMPTY;
    case PTL_EQ_DROPPED: return EVENTS_DROPPED;
    case PTL_IN_USE: case PTL_PT_IN_USE: return IN_USE;
    case PTL_NO_SPACE: case PTL_LIST_TOO_LONG: case PTL_PT_FULL: return NO_SPACE;
    case PTL_ARG_INVALID: return INVALID;
    default: return FAILED;
    }
}

static ptl_process_t to_process(bool logical, uint64_t id)
{
    bool any = id == UINT64_MAX;
    if (logical)
        return (ptl_process_t){.rank = any ? PTL_RANK_ANY : (ptl_rank_t)id};
    return (ptl_process_t){.phys = {.nid = any ? PTL_NID_ANY : (ptl_nid_t)(id >> 32),
                                    .pid = any ? PTL_PID_ANY : (ptl_pid_t)(uint32_t)id}};
}

static uint64_t from_process(bool logical, ptl_process_t process)
{
    return logical ? process.rank : (uint64_t)process.phys.nid << 32 | process.phys.pid;
}

uint32_t ferrule_ptl_open(bool logical, struct interface **opened, struct facts *facts)
{
    int code = PtlInit();
    if (code != PTL_OK)
        return status(code);
    struct interface *it = calloc(1, sizeof *it);
    ptl_ni_limits_t limits, wanted = {
        .max_entries = INT_MAX, .max_unexpected_headers = 1 << 16, .max_mds = 16, .max_cts = 16,
        .max_eqs = 16, .max_pt_index = 63, .max_iovecs = 1, .max_list_size = INT_MAX,
        .max_triggered_ops = 1, .max_msg_size = PTL_SIZE_MAX,
    };
    unsigned options = PTL_NI_MATCHING | (logical ? PTL_NI_LOGICAL : PTL_NI_PHYSICAL);
    ptl_process_t me;
    code = it ? PtlNIInit(PTL_IFACE_DEFAULT, options, PTL_PID_ANY, &wanted, &limits, &it->ni)
              : PTL_NO_SPACE;
    if (code == PTL_OK)
        code = PtlGetPhysId(it->ni, &me);
    if (code != PTL_OK) {
        free(it);
        PtlFini();
        return status(code);
    }
    it->logical = logical;
    *facts = (struct facts){from_process(false, me), limits.max_msg_size, limits.max_entries,
                            limits.max_unexpected_headers};
    *opened = it;
    return DONE;
}

uint32_t ferrule_ptl_map(struct interface *it, const uint64_t *physical, size_t ranks)
{
    ptl_process_t *map = calloc(ranks, sizeof *map);
    for (size_t rank = 0; map && rank < ranks; rank++)
        map[rank] = to_process(false, physical[rank]);
    int code = map ? PtlSetMap(it->ni, ranks, map) : PTL_NO_SPACE;
    free(map);
    /* The launcher, or another user of the interface, has set the map already. */
    return status(code == PTL_IGNORED ? PTL_OK : code);
}

/* Makes the event queues, one descriptor over all memory, and the three portals. */
uint32_t ferrule_ptl_start(struct interface *it, size_t send_events, size_t receive_events)
{
    int code = PtlGetUid(it->ni, &it->uid);
    for (int queue = 0; code == PTL_OK && queue < QUEUES; queue++)
        code = PtlEQAlloc(it->ni, queue == SENDS ? send_events : receive_events, it->queues + queue);
    ptl_md_t all = {.length = PTL_SIZE_MAX, .eq_handle = it->queues[SENDS], .ct_handle = PTL_CT_NONE};
    ptl_pt_index_t index;
    if (code == PTL_OK)
        code = PtlMDBind(it->ni, &all, &it->memory);
    if (code == PTL_OK)
        code = PtlPTAlloc(it->ni, PTL_PT_FLOWCTRL, it->queues[RECEIVES], RECEIVE, &index);
    if (code == PTL_OK)
        code = PtlPTAlloc(it->ni, 0, PTL_EQ_NONE, READ, &index);
    if (code == PTL_OK)
        code = PtlPTAlloc(it->ni, PTL_PT_FLOWCTRL, it->queues[SIGNALS], CONTROL, &index);
    return status(code);
}

void ferrule_ptl_close(struct interface *it)
{
    PtlNIFini(it->ni);
    PtlFini();
    free(it);
}

static ptl_me_t entry(const struct interface *it, const struct request *request, unsigned options)
{
    return (ptl_me_t){
        .start = request->start, .length = request->length, .min_free = request->min_free,
        .ct_handle = PTL_CT_NONE, .uid = it->uid, .options = options,
        .match_id = to_process(it->logical, request->process),
        .match_bits = request->bits, .ignore_bits = request->ignore,
    };
}

/* Local offsets make the interface ignore a put's remote offset, which carries a key. */
#define TAKES_PUTS (PTL_ME_OP_PUT | PTL_ME_MANAGE_LOCAL)

uint32_t ferrule_ptl_append(struct interface *it, uint32_t role, const struct request *request,
                            uint64_t *handle)
{
    static const struct {
        enum portal portal;
        ptl_list_t list;
        unsigned options;
    } roles[] = {
        [POSTED] = {RECEIVE, PTL_PRIORITY_LIST,
                    TAKES_PUTS | PTL_ME_USE_ONCE | PTL_ME_EVENT_UNLINK_DISABLE},
        [BLOCK] = {RECEIVE, PTL_OVERFLOW_LIST, TAKES_PUTS | PTL_ME_NO_TRUNCATE | PTL_ME_MAY_ALIGN},
        [HEADERS] = {RECEIVE, PTL_OVERFLOW_LIST, TAKES_PUTS},
        [EXPOSED] = {READ, PTL_PRIORITY_LIST, PTL_ME_OP_GET | PTL_ME_EVENT_COMM_DISABLE},
        [MAILBOX] = {CONTROL, PTL_PRIORITY_LIST, PTL_ME_OP_PUT},
    };
    ptl_me_t me = entry(it, request, roles[role].options | PTL_ME_EVENT_LINK_DISABLE);
    ptl_handle_me_t made;
    int code = PtlMEAppend(it->ni, roles[role].portal, &me, roles[role].list,
                           (void *)(uintptr_t)request->user, &made);
    memcpy(handle, &made, sizeof made);
    return status(code);
}

uint32_t ferrule_ptl_unlink(uint64_t handle)
{
    ptl_handle_me_t me;
    memcpy(&me, &handle, sizeof me);
    return status(PtlMEUnlink(me));
}

uint32_t ferrule_ptl_search(struct interface *it, const struct request *request, bool delete)
{
    ptl_me_t me = entry(it, request, PTL_ME_OP_PUT | PTL_ME_USE_ONCE);
    return status(PtlMESearch(it->ni, RECEIVE, &me, delete ? PTL_SEARCH_DELETE : PTL_SEARCH_ONLY,
                              (void *)(uintptr_t)request->user));
}

/* A get if the portal is READ, and otherwise an acknowledged put. */
uint32_t ferrule_ptl_transfer(struct interface *it, uint32_t portal, const struct request *request)
{
    ptl_process_t target = to_process(it->logical, request->process);
    ptl_size_t local = request->length ? (uintptr_t)request->start : 0;
    void *user = (void *)(uintptr_t)request->user;
    if (portal == READ)
        return status(PtlGet(it->memory, local, request->length, target, portal, request->bits,
                             request->offset, user));
    return status(PtlPut(it->memory, local, request->length, PTL_ACK_REQ, target, portal,
                         request->bits, request->offset, user, request->header));
}

uint32_t ferrule_ptl_enable(struct interface *it, uint32_t portal)
{
    return status(PtlPTEnable(it->ni, portal));
}

static enum kind kind(ptl_event_kind_t type)
{
    switch (type) {
    case PTL_EVENT_PUT: return PUT;
    case PTL_EVENT_PUT_OVERFLOW: return PUT_OVERFLOW;
    case PTL_EVENT_SEARCH: return SEARCH;
    case PTL_EVENT_SEND: return SEND;
    case PTL_EVENT_ACK: return ACK;
    case PTL_EVENT_REPLY: return REPLY;
    case PTL_EVENT_PT_DISABLED: return DISABLED;
    case PTL_EVENT_AUTO_UNLINK: return UNLINKED;
    case PTL_EVENT_AUTO_FREE: return FREED;
    default: return OTHER;
    }
}

static enum fault fault(ptl_ni_fail_t type)
{
    switch (type) {
    case PTL_NI_OK: return NONE;
    case PTL_NI_DROPPED: case PTL_NI_NO_MATCH: return DROPPED;
    case PTL_NI_PT_DISABLED: return PORTAL_DISABLED;
    case PTL_NI_PERM_VIOLATION: case PTL_NI_OP_VIOLATION: return FORBIDDEN;
    case PTL_NI_SEGV: return BAD_BUFFER;
    default: return UNDELIVERABLE;
    }
}

uint32_t ferrule_ptl_event(struct interface *it, uint32_t queue, struct event *out)
{
    ptl_event_t event;
    int code = PtlEQGet(it->queues[queue], &event);
    if (code == PTL_OK)
        *out = (struct event){
            .start = event.start, .length = event.mlength,
            .process = from_process(it->logical, event.initiator), .bits = event.match_bits,
            .header = event.hdr_data, .offset = event.remote_offset,
            .user = (uintptr_t)event.user_ptr, .kind = kind(event.type),
            .fault = fault(event.ni_fail_type),
        };
    return status(code);
}
