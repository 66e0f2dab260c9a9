/* One rank, under callgrind: wildcard probes, cancels from the newest, and frees of communicators,
 * while few other messages and receives wait, and then while many do. Each leaves a dump. */
#include "program.h"

#include <valgrind/callgrind.h>

enum { FEW = 200, MANY = 20000, ROUNDS = 100, TAG = 1 };

static MPI_Comm busy, quiet;
static MPI_Request receives[MANY];
static int inboxes[MANY], posted;

static void probe(void)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, quiet, &found, MPI_STATUS_IGNORE);
    CHECK(!found, "a probe found another communicator's message");
}

static void cancel_newest(void)
{
    int cancelled;
    MPI_Status status;
    MPI_Cancel(&receives[--posted]);
    MPI_Wait(&receives[posted], &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled, "receive %d was not cancelled", posted);
}

static void make_and_free(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_SELF, &comm);
    MPI_Comm_free(&comm);
}

/* The first round may index what has piled up, once. */
static void count(void (*round)(void))
{
    round();
    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 0; i < ROUNDS; i++)
        round();
    CALLGRIND_DUMP_STATS;
    CALLGRIND_STOP_INSTRUMENTATION;
}

static void with_backlog(int size)
{
    for (int i = 0; i < size; i++)
        MPI_Send(&i, 1, MPI_INT, rank, i, busy);
    MPI_Probe(rank, size - 1, busy, MPI_STATUS_IGNORE);
    for (; posted < size; posted++)
        MPI_Irecv(&inboxes[posted], 1, MPI_INT, MPI_ANY_SOURCE, TAG, quiet, &receives[posted]);

    count(probe);
    count(cancel_newest);
    count(make_and_free);

    for (int i = 0, got; i < size; i++) {
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, busy, MPI_STATUS_IGNORE);
        CHECK(got == i, "message %d came in place of %d", got, i);
    }
    for (int i = 0; i < posted; i++) {
        MPI_Send(&i, 1, MPI_INT, rank, TAG, quiet);
        MPI_Wait(&receives[i], MPI_STATUS_IGNORE);
        CHECK(inboxes[i] == i, "receive %d got message %d", i, inboxes[i]);
    }
    posted = 0;
}

int main(void)
{
    start();
    MPI_Comm_dup(WORLD, &busy);
    MPI_Comm_dup(WORLD, &quiet);
    with_backlog(FEW);
    with_backlog(MANY);
    return finish();
}
