/* Probes and matched probes. */
#include "conformance.h"

static struct sends send_ladder(void)
{
    struct sends sends = begin_sends(LADDER_STEPS);
    for (int i = 0; i < LADDER_STEPS; i++)
        post_send(&sends, ladder(i), key_of(rank, i), next, i, WORLD);
    return sends;
}

static void check_nothing_waits(int tag)
{
    int found;
    MPI_Message message;
    MPI_Iprobe(MPI_ANY_SOURCE, tag, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found, "MPI_Iprobe found a message with tag %d", tag);
    MPI_Improbe(MPI_ANY_SOURCE, tag, WORLD, &found, &message, MPI_STATUS_IGNORE);
    CHECK(!found, "MPI_Improbe found a message with tag %d", tag);
}

/* Polling with MPI_Iprobe alone has to make progress, and a probe consumes nothing. */
static void plain(void)
{
    struct sends sends = send_ladder();
    for (int i = 0; i < LADDER_STEPS; i++) {
        MPI_Status status;
        for (int found = 0; !found;)
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &status);
        CHECK_STATUS(&status, prev, i, ladder(i));
        MPI_Probe(prev, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Probe(prev, MPI_ANY_TAG, WORLD, &status);
        CHECK_STATUS(&status, prev, i, ladder(i));
        FINISH_RECEIVE(post_receive(ladder(i), prev, i, WORLD), prev, i, ladder(i), key_of(prev, i));
        check_nothing_waits(i);
    }
    finish_sends(sends);
}

/* A matched message is hidden from other probes, and can be received in any order. */
static void matched(void)
{
    struct sends sends = send_ladder();
    MPI_Message messages[LADDER_STEPS];
    MPI_Status status;
    for (int i = 0; i < LADDER_STEPS; i++) {
        if (i % 2)
            MPI_Mprobe(prev, i, WORLD, &messages[i], &status);
        for (int found = i % 2; !found;)
            MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &messages[i], &status);
        CHECK_STATUS(&status, prev, i, ladder(i));
        check_nothing_waits(i);
    }
    for (int i = LADDER_STEPS - 1; i >= 0; i--) {
        struct buffer in = blank_buffer(ladder(i) + 5, i);
        MPI_Request request;
        if (i % 3) {
            MPI_Mrecv(in.data, in.length, MPI_BYTE, &messages[i], &status);
        } else {
            MPI_Imrecv(in.data, in.length, MPI_BYTE, &messages[i], &request);
            MPI_Wait(&request, &status);
        }
        CHECK(messages[i] == MPI_MESSAGE_NULL, "the message handle was not cleared");
        CHECK_STATUS(&status, prev, i, ladder(i));
        CONSUME(in, ladder(i), key_of(prev, i));
    }
    finish_sends(sends);
}

static void matched_synchronous(void)
{
    MPI_Request request;
    MPI_Message message;
    int got = -1;
    MPI_Issend(&rank, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Mprobe(prev, 0, WORLD, &message, MPI_STATUS_IGNORE);
    MPI_Mrecv(&got, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(got == prev, "received %d from rank %d", got, prev);
}

const struct test_case probe_cases[] = {
    {"probe.plain", plain, ALWAYS},
    {"probe.matched", matched, ALWAYS},
    {"probe.matched_synchronous", matched_synchronous, ALWAYS},
    {0},
};
