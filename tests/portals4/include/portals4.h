/* The part of the Portals 4 interface that src/portals/system/glue.c uses, so that `make lint` can
 * compile it without the library. The specification fixes these names and signatures, and leaves
 * values and layouts to each implementation: nothing built with this file can be linked or run. */
#ifndef PORTALS4_H
#define PORTALS4_H

#include <stdint.h>

typedef uint64_t ptl_size_t, ptl_match_bits_t, ptl_hdr_data_t;
typedef uint32_t ptl_nid_t, ptl_pid_t, ptl_rank_t, ptl_uid_t, ptl_pt_index_t, ptl_interface_t;

/* Distinct types, so that a handle of the wrong kind does not compile. */
typedef struct ptl_ni *ptl_handle_ni_t;
typedef struct ptl_eq *ptl_handle_eq_t;
typedef struct ptl_ct *ptl_handle_ct_t;
typedef struct ptl_md *ptl_handle_md_t;
typedef struct ptl_me *ptl_handle_me_t;

#define PTL_EQ_NONE ((ptl_handle_eq_t)0)
#define PTL_CT_NONE ((ptl_handle_ct_t)0)
#define PTL_SIZE_MAX UINT64_MAX

enum { PTL_IFACE_DEFAULT, PTL_NID_ANY, PTL_PID_ANY, PTL_RANK_ANY };
enum {
    PTL_OK, PTL_FAIL, PTL_ARG_INVALID, PTL_NO_INIT, PTL_NO_SPACE, PTL_IN_USE, PTL_LIST_TOO_LONG,
    PTL_PT_FULL, PTL_PT_IN_USE, PTL_EQ_EMPTY, PTL_EQ_DROPPED, PTL_IGNORED,
};
enum { PTL_NI_MATCHING = 1, PTL_NI_LOGICAL = 2, PTL_NI_PHYSICAL = 4 };
enum { PTL_PT_FLOWCTRL = 1 };
enum {
    PTL_ME_OP_PUT = 1 << 0, PTL_ME_OP_GET = 1 << 1, PTL_ME_USE_ONCE = 1 << 2,
    PTL_ME_MANAGE_LOCAL = 1 << 3, PTL_ME_MAY_ALIGN = 1 << 4, PTL_ME_NO_TRUNCATE = 1 << 5,
    PTL_ME_EVENT_LINK_DISABLE = 1 << 6, PTL_ME_EVENT_UNLINK_DISABLE = 1 << 7,
    PTL_ME_EVENT_COMM_DISABLE = 1 << 8,
};

typedef enum { PTL_PRIORITY_LIST, PTL_OVERFLOW_LIST } ptl_list_t;
typedef enum { PTL_SEARCH_ONLY, PTL_SEARCH_DELETE } ptl_search_op_t;
typedef enum { PTL_NO_ACK_REQ, PTL_ACK_REQ } ptl_ack_req_t;
typedef enum {
    PTL_NI_OK, PTL_NI_UNDELIVERABLE, PTL_NI_PT_DISABLED, PTL_NI_DROPPED, PTL_NI_PERM_VIOLATION,
    PTL_NI_OP_VIOLATION, PTL_NI_SEGV, PTL_NI_NO_MATCH,
} ptl_ni_fail_t;
typedef enum {
    PTL_EVENT_GET, PTL_EVENT_PUT, PTL_EVENT_PUT_OVERFLOW, PTL_EVENT_REPLY, PTL_EVENT_SEND,
    PTL_EVENT_ACK, PTL_EVENT_PT_DISABLED, PTL_EVENT_AUTO_UNLINK, PTL_EVENT_AUTO_FREE,
    PTL_EVENT_SEARCH,
} ptl_event_kind_t;

typedef union {
    struct { ptl_nid_t nid; ptl_pid_t pid; } phys;
    ptl_rank_t rank;
} ptl_process_t;

typedef struct {
    int max_entries, max_unexpected_headers, max_mds, max_cts, max_eqs, max_pt_index, max_iovecs,
        max_list_size, max_triggered_ops;
    ptl_size_t max_msg_size;
} ptl_ni_limits_t;

typedef struct {
    void *start;
    ptl_size_t length;
    unsigned options;
    ptl_handle_eq_t eq_handle;
    ptl_handle_ct_t ct_handle;
} ptl_md_t;

typedef struct {
    void *start;
    ptl_size_t length, min_free;
    ptl_handle_ct_t ct_handle;
    ptl_uid_t uid;
    unsigned options;
    ptl_process_t match_id;
    ptl_match_bits_t match_bits, ignore_bits;
} ptl_me_t;

typedef struct {
    void *start, *user_ptr;
    ptl_hdr_data_t hdr_data;
    ptl_match_bits_t match_bits;
    ptl_size_t mlength, remote_offset;
    ptl_process_t initiator;
    ptl_event_kind_t type;
    ptl_ni_fail_t ni_fail_type;
} ptl_event_t;

int PtlInit(void);
void PtlFini(void);
int PtlNIInit(ptl_interface_t, unsigned options, ptl_pid_t, const ptl_ni_limits_t *desired,
              ptl_ni_limits_t *actual, ptl_handle_ni_t *);
int PtlNIFini(ptl_handle_ni_t);
int PtlSetMap(ptl_handle_ni_t, ptl_size_t count, const ptl_process_t *);
int PtlGetUid(ptl_handle_ni_t, ptl_uid_t *);
int PtlGetPhysId(ptl_handle_ni_t, ptl_process_t *);
int PtlEQAlloc(ptl_handle_ni_t, ptl_size_t count, ptl_handle_eq_t *);
int PtlEQGet(ptl_handle_eq_t, ptl_event_t *);
int PtlPTAlloc(ptl_handle_ni_t, unsigned options, ptl_handle_eq_t, ptl_pt_index_t wanted,
               ptl_pt_index_t *);
int PtlPTEnable(ptl_handle_ni_t, ptl_pt_index_t);
int PtlMDBind(ptl_handle_ni_t, const ptl_md_t *, ptl_handle_md_t *);
int PtlMEAppend(ptl_handle_ni_t, ptl_pt_index_t, const ptl_me_t *, ptl_list_t, void *user,
                ptl_handle_me_t *);
int PtlMEUnlink(ptl_handle_me_t);
int PtlMESearch(ptl_handle_ni_t, ptl_pt_index_t, const ptl_me_t *, ptl_search_op_t, void *user);
int PtlPut(ptl_handle_md_t, ptl_size_t local_offset, ptl_size_t length, ptl_ack_req_t,
           ptl_process_t, ptl_pt_index_t, ptl_match_bits_t, ptl_size_t remote_offset, void *user,
           ptl_hdr_data_t);
int PtlGet(ptl_handle_md_t, ptl_size_t local_offset, ptl_size_t length, ptl_process_t,
           ptl_pt_index_t, ptl_match_bits_t, ptl_size_t remote_offset, void *user);

#endif
