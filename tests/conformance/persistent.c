/* Persistent requests, started again and again with new data. */
#include "conformance.h"

enum { ROUNDS = 3 };

static void restart(request_send *init, int steps)
{
    struct buffer out[LADDER_STEPS], in[LADDER_STEPS];
    MPI_Request sends[LADDER_STEPS], receives[LADDER_STEPS];
    MPI_Status statuses[LADDER_STEPS];
    for (int i = 0; i < steps; i++) {
        out[i] = blank_buffer(ladder(i), i);
        in[i] = blank_buffer(ladder(i), 5 * i);
        init(out[i].data, out[i].length, MPI_BYTE, next, i, WORLD, &sends[i]);
        MPI_Recv_init(in[i].data, in[i].length, MPI_BYTE, i % 2 ? prev : MPI_ANY_SOURCE, i, WORLD,
                      &receives[i]);
    }
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < steps; i++)
            fill(out[i].data, ladder(i), key_of(rank, round) + i);
        MPI_Startall(steps, receives);
        signal_ring(prev, next);
        MPI_Startall(steps, sends);
        MPI_Waitall(steps, receives, statuses);
        MPI_Waitall(steps, sends, MPI_STATUSES_IGNORE);
        for (int i = 0; i < steps; i++) {
            CHECK_STATUS(&statuses[i], prev, i, ladder(i));
            CHECK(first_difference(in[i].data, ladder(i), key_of(prev, round) + i) == ladder(i),
                  "%zu bytes differ in round %d", ladder(i), round);
        }
    }
    for (int i = 0; i < steps; i++) {
        MPI_Request_free(&sends[i]);
        MPI_Request_free(&receives[i]);
        CONSUME(in[i], ladder(i), key_of(prev, ROUNDS - 1) + i);
        discard(out[i]);
    }
}

static void restart_buffered(int steps)
{
    attach_send_buffer(ROUNDS + 1);
    restart(MPI_Bsend_init, steps);
    detach_send_buffer();
}

static void every_mode(void)
{
    restart(MPI_Send_init, LADDER_STEPS);
    restart(MPI_Ssend_init, LADDER_STEPS);
    restart(MPI_Rsend_init, LADDER_STEPS);
    restart_buffered(3);
}

/* Only if named: above the eager limit, pml/ob1 sends the first start's data again, over any BTL. */
static void long_buffered(void)
{
    restart_buffered(LADDER_STEPS);
}

/* Each start has to rewind a datatype with gaps. */
static void strided(void)
{
    for (int step = 2; step < LADDER_STEPS; step++) {
        int count = (int)(ladder(step) / sizeof(int));
        int *out = allocate(2 * ladder(step)), *in = allocate(2 * ladder(step));
        MPI_Datatype even;
        MPI_Request requests[2];
        MPI_Type_vector(count, 1, 2, MPI_INT, &even);
        MPI_Type_commit(&even);
        MPI_Recv_init(in, 1, even, prev, 0, WORLD, &requests[0]);
        MPI_Send_init(out, 1, even, next, 0, WORLD, &requests[1]);
        for (int round = 1; round <= ROUNDS; round++) {
            for (int i = 0; i < 2 * count; i++)
                out[i] = i * round + rank;
            MPI_Startall(2, requests);
            MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
            for (int i = 0; i < 2 * count; i++)
                CHECK(in[i] == (i % 2 ? 0 : i * round + prev), "int %d of %d is wrong", i, 2 * count);
        }
        MPI_Request_free(&requests[0]);
        MPI_Request_free(&requests[1]);
        MPI_Type_free(&even);
        free(out);
        free(in);
    }
}

static void after_cancel(void)
{
    MPI_Request request;
    MPI_Status status;
    int got = -1, cancelled;
    MPI_Recv_init(&got, 1, MPI_INT, prev, 0, WORLD, &request);
    MPI_Start(&request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled, "an unmatched persistent receive was not cancelled");

    MPI_Start(&request);
    signal_ring(prev, next);
    MPI_Send(&rank, 1, MPI_INT, next, 0, WORLD);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(!cancelled && got == prev, "the restarted receive got %d, cancelled=%d", got, cancelled);
    MPI_Request_free(&request);
}

const struct test_case persistent_cases[] = {
    {"persistent.every_mode", every_mode, ALWAYS},
    {"ob1_faults.persistent_bsend", long_buffered, NAMED},
    {"persistent.strided", strided, ALWAYS},
    {"persistent.after_cancel", after_cancel, ALWAYS},
    {0},
};
