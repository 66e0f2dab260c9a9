/* A library that is preloaded over Soft-RoCE, and gives Ferrule the habits of real adapters.
 *
 *   ADAPTER=PROFILE       one of those in settings.c
 *   ADAPTER_PORTS=LIST    made-up devices, with ";" between them: a name, and then any of
 *                           on=N       the Soft-RoCE device behind it (0)
 *                           speed=N    in Gbit/s: 10, 25, 40, 100, 200 or 400
 *                           cpus=LIST  the processors beside it
 *                           class=N    the site's traffic class
 *                           lid=N      makes it InfiniBand, on device N % 2 and fabric N / 256
 *                           prefix=N, manager=N    its subnet, and its manager's LID
 *   ADAPTER_FAIL=CALL:N   the Nth such call fails. After N, "+" fails all later ones too, and "@"
 *                         counts from the end of MPI_Init
 *   ADAPTER_EVENT=KIND:N  after the Nth post from then on: device, port, cq or qp
 *
 * A failure leaves the file "failed", and each rank leaves its ports' counts in "adapter.RANK". */
#pragma once
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What a device does when it is asked for more inline data than it has. */
enum excess { REFUSES, LACKS_MEMORY, ANSWERS_ITS_OWN, ECHOES };

struct profile {
    const char *name;
    unsigned inline_bytes;
    enum excess excess;
    int send_entries, receive_entries, max_qp, max_qp_wr, read_pool;
    bool no_srq, no_atomics, no_ud, is_efa, is_mana, swaps_atomics, writes_in_order, unlocks;
};

struct port {
    /* As Ferrule sees it. */
    struct ibv_device device;
    struct ibv_device *real;
    int on, speed, lid, prefix, manager;
    atomic_long sends, bytes_read, reads, writes, relaxed, strict, unlocked, class, queue_pairs, serving;
};

/* A context that Ferrule has opened. */
struct opening {
    struct ibv_context *_Atomic context;
    struct port *port;
    struct ibv_context_ops real;
    __typeof__(((struct verbs_context *)0)->create_cq_ex) create_cq_ex;
    int other_events;
    struct ibv_async_event event;
};

/* Without ADAPTER, its name is NULL. */
extern struct profile profile;

struct port *port_of(struct ibv_device *device);
struct ibv_device **list_ports(struct ibv_device **real, int *count);
struct opening *opening_of(struct ibv_context *context);
/* Whether this call is to fail. If so, errno is set. */
bool fails(const char *call);
/* The kind of event to raise after this post, or -1. */
int event_due(void);
bool raises_events(void);

/* The kernel wants the real descriptor of events while a queue is made. */
void swap_events(struct ibv_context *context);
#define MAKE(context, call) ({ swap_events(context); void *made = call; swap_events(context); made; })

void take_over_queues(struct opening *opening);
struct ibv_pd *real_domain(struct ibv_pd *domain);
void lose_datagrams_to(struct ibv_ah *handle, bool lose);
void enter_queue(struct ibv_cq *cq), leave_queue(struct ibv_cq *cq);

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
/* A queue pair number that nobody has. */
enum { NOWHERE = 0xabcde };
