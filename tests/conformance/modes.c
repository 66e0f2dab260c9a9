/* Standard, synchronous, buffered and ready sends, blocking and not. */
#include "conformance.h"

typedef int blocking_send(const void *, int, MPI_Datatype, int, int, MPI_Comm);

/* Each buffer is overwritten as soon as MPI allows it. */
static void run_mode(blocking_send *send, request_send *start)
{
    struct receive in[2 * LADDER_STEPS];
    for (int i = 0; i < COUNT(in); i++)
        in[i] = post_receive(ladder(i), prev, i, WORLD);
    signal_ring(prev, next);
    for (int i = 0; i < COUNT(in); i++) {
        struct buffer out = filled_buffer(ladder(i), i, key_of(rank, i));
        MPI_Request request = MPI_REQUEST_NULL;
        if (i < LADDER_STEPS)
            send(out.data, out.length, MPI_BYTE, next, i, WORLD);
        else
            start(out.data, out.length, MPI_BYTE, next, i, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        fill(out.data, out.length, 0);
        CONSUME(out, out.length, 0);
    }
    for (int i = 0; i < COUNT(in); i++)
        FINISH_RECEIVE(in[i], prev, i, ladder(i), key_of(prev, i));
}

static void standard(void)
{
    run_mode(MPI_Send, MPI_Isend);
}

static void synchronous(void)
{
    run_mode(MPI_Ssend, MPI_Issend);
}

static void ready(void)
{
    run_mode(MPI_Rsend, MPI_Irsend);
}

static void buffered(void)
{
    attach_send_buffer(3);
    run_mode(MPI_Bsend, MPI_Ibsend);
    for (int i = 0; i < LADDER_STEPS; i++) { /* these return with no receive posted */
        struct buffer out = filled_buffer(ladder(i), i, key_of(rank, i));
        MPI_Bsend(out.data, out.length, MPI_BYTE, next, i, WORLD);
        discard(out);
    }
    for (int i = 0; i < LADDER_STEPS; i++)
        FINISH_RECEIVE(post_receive(ladder(i), prev, i, WORLD), prev, i, ladder(i), key_of(prev, i));
    detach_send_buffer();
}

static void synchronous_waits_for_match(void)
{
    struct buffer out[LADDER_STEPS];
    MPI_Request requests[LADDER_STEPS];
    for (int i = 0; i < LADDER_STEPS; i++) {
        out[i] = filled_buffer(ladder(i), i, key_of(rank, i));
        MPI_Issend(out[i].data, out[i].length, MPI_BYTE, next, i, WORLD, &requests[i]);
    }
    signal_ring(next, prev);
    signal_ring(prev, next);
    for (int i = 0; i < LADDER_STEPS; i++) {
        int done;
        MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE);
        CHECK(!done, "MPI_Issend of %d bytes completed with no receive posted", out[i].length);
    }
    signal_ring(next, prev);
    for (int i = 0; i < LADDER_STEPS; i++)
        FINISH_RECEIVE(post_receive(ladder(i), prev, i, WORLD), prev, i, ladder(i), key_of(prev, i));
    MPI_Waitall(LADDER_STEPS, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < LADDER_STEPS; i++)
        discard(out[i]);
}

static void replace(void)
{
    for (int i = 0; i < LADDER_STEPS; i++) {
        struct buffer both = filled_buffer(ladder(i), i, key_of(rank, i));
        MPI_Sendrecv_replace(both.data, both.length, MPI_BYTE, next, 0, prev, 0, WORLD,
                             MPI_STATUS_IGNORE);
        CONSUME(both, ladder(i), key_of(prev, i));
    }
}

static void freed_request(void)
{
    struct sends sends = begin_sends(LADDER_STEPS);
    for (int i = 0; i < LADDER_STEPS; i++) {
        post_send(&sends, ladder(i), key_of(rank, i), next, i, WORLD);
        MPI_Request_free(&sends.requests[i]);
    }
    for (int i = 0; i < LADDER_STEPS; i++)
        FINISH_RECEIVE(post_receive(ladder(i), prev, i, WORLD), prev, i, ladder(i), key_of(prev, i));
    signal_ring(prev, next);
    finish_sends(sends);
}

const struct test_case mode_cases[] = {
    {"modes.standard", standard, ALWAYS},
    {"modes.synchronous", synchronous, ALWAYS},
    {"modes.ready", ready, ALWAYS},
    {"modes.buffered", buffered, ALWAYS},
    {"modes.synchronous_waits", synchronous_waits_for_match, ALWAYS},
    {"modes.replace", replace, ALWAYS},
    {"modes.freed_request", freed_request, ALWAYS},
    {0},
};
