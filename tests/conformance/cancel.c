/* A cancelled receive either gets its whole message or leaves it for the next one. */
#include "conformance.h"

static bool cancel(MPI_Request *request)
{
    MPI_Status status;
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

static void unmatched(void)
{
    struct receive in[8];
    for (int i = 0; i < COUNT(in); i++)
        in[i] = post_receive(64, i & 2 ? MPI_ANY_SOURCE : prev, i & 4 ? MPI_ANY_TAG : 0, WORLD);
    for (int i = 0; i < COUNT(in); i += 2)
        CHECK(cancel(&in[i].request), "an unmatched receive was not cancelled");
    MPI_Barrier(WORLD);

    struct sends sends = begin_sends(COUNT(in));
    for (int i = 1; i < COUNT(in); i += 2)
        post_send(&sends, 64, key_of(rank, i), next, 0, WORLD);
    for (int i = 1; i < COUNT(in); i += 2)
        FINISH_RECEIVE(in[i], prev, 0, 64, key_of(prev, i));
    for (int i = 0; i < COUNT(in); i += 2)
        CONSUME(in[i].buffer, 0, 0);
    finish_sends(sends);
}

static void already_matched(void)
{
    for (int i = 0; i < LADDER_STEPS; i++) {
        struct receive in = post_receive(ladder(i), prev, 0, WORLD);
        struct sends sends = begin_sends(1);
        post_send(&sends, ladder(i), key_of(rank, i), next, 0, WORLD);
        signal_ring(next, prev);
        CHECK(!cancel(&in.request), "a matched receive of %zu bytes was cancelled", ladder(i));
        CONSUME(in.buffer, ladder(i), key_of(prev, i));
        finish_sends(sends);
    }
}

void race_cancel_with_arrival(int tag, int rounds)
{
    for (int i = 0; i < rounds; i++) {
        size_t length = ladder(i % 6);
        struct receive in = post_receive(length, prev, tag, WORLD);
        struct sends sends = begin_sends(1);
        post_send(&sends, length, key_of(rank, i), next, tag, WORLD);
        for (int polls = i % 5, done; polls > 0; polls--)
            MPI_Request_get_status(in.request, &done, MPI_STATUS_IGNORE);
        if (cancel(&in.request)) {
            struct receive again = post_receive(length, prev, tag, WORLD);
            FINISH_RECEIVE(again, prev, tag, length, key_of(prev, i));
            length = 0;
        }
        CONSUME(in.buffer, length, key_of(prev, i));
        finish_sends(sends);
    }
}

static void racing(void)
{
    race_cancel_with_arrival(0, 6 + scaled(100));
}

/* MPI lets the cancelling of a send fail, and then the message has to arrive. */
static void sends(void)
{
    for (int i = 0; i < LADDER_STEPS; i++) {
        struct receive in = post_receive(ladder(i), prev, 0, WORLD);
        struct sends out = begin_sends(1);
        post_send(&out, ladder(i), key_of(rank, i), next, 0, WORLD);
        int cancelled = cancel(&out.requests[0]);
        MPI_Sendrecv_replace(&cancelled, 1, MPI_INT, next, 1, prev, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(cancel(&in.request) == cancelled, "the two ends disagree about a cancelled send");
        CONSUME(in.buffer, cancelled ? 0 : ladder(i), key_of(prev, i));
        finish_sends(out);
    }
}

const struct test_case cancel_cases[] = {
    {"cancel.unmatched", unmatched, ALWAYS}, {"cancel.already_matched", already_matched, ALWAYS},
    {"cancel.racing", racing, ALWAYS},       {"cancel.sends", sends, ALWAYS},
    {0},
};
