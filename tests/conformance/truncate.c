/* A receive that is too small reports it and writes nothing past its buffer. These cases run only
 * if named: pml/ob1 overruns the buffer when it moves a message by put or get, over any BTL. */
#include "conformance.h"

static void too_small(size_t length, size_t room, bool expected, MPI_Comm comm)
{
    /* The guard is as long as the message, so that an overrun is reported and harms nothing. */
    struct buffer in = blank_buffer(length, (unsigned)room);
    struct sends sends = begin_sends(2);
    MPI_Request request;
    int error, class;
    if (expected) {
        MPI_Irecv(in.data, (int)room, MPI_BYTE, prev, 0, comm, &request);
        signal_ring(prev, next);
    }
    post_send(&sends, length, key_of(rank, room), next, 0, comm);
    post_send(&sends, 16, key_of(rank, 0), next, 0, comm);
    if (expected) {
        error = MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Probe(prev, 0, comm, MPI_STATUS_IGNORE);
        error = MPI_Recv(in.data, (int)room, MPI_BYTE, prev, 0, comm, MPI_STATUS_IGNORE);
    }
    MPI_Error_class(error, &class);
    CHECK(class == MPI_ERR_TRUNCATE, "%zu bytes into %zu gave error class %d", length, room, class);
    FINISH_RECEIVE(post_receive(16, prev, 0, comm), prev, 0, 16, key_of(prev, 0));
    finish_sends(sends);
    CONSUME(in, room, key_of(prev, room));
}

static void steps(int first, int end)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    for (int step = first; step < end; step++) {
        size_t length = ladder(step), rooms[] = {0, length / 7, length - 1};
        for (int i = 0; i < 2 * COUNT(rooms); i++)
            too_small(length, rooms[i / 2], i % 2, comm);
    }
    MPI_Comm_free(&comm);
}

static void short_messages(void)
{
    steps(1, 4);
}

static void long_messages(void)
{
    steps(4, LADDER_STEPS);
}

const struct test_case truncate_cases[] = {
    {"truncate.short", short_messages, NAMED},
    {"truncate.long", long_messages, NAMED},
    {0},
};
