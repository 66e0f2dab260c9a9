/* Rank 0 stops, with all its threads, as soon as its blocking calls have returned. Rank 1 must
 * still get what they sent, and only then lets rank 0 go on. */
#include "program.h"

#include <signal.h>

enum { SENDS, BROADCASTS, WAITALL, ACKNOWLEDGEMENTS, SEND_AFTER_ISENDS, PATTERNS };
enum { ROW = 12, MOST = 64 };

static void calls(int pattern, int count)
{
    MPI_Request requests[MOST];
    int value = 7, values[MOST], pending = 0, found = 0;
    while (rank == 0 && pattern == ACKNOWLEDGEMENTS && !found)
        MPI_Iprobe(1, count - 1, WORLD, &found, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) {
        values[i] = 0;
        if (pattern == BROADCASTS)
            MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
        else if (pattern == ACKNOWLEDGEMENTS && rank == 1)
            MPI_Issend(&value, 1, MPI_INT, 0, i, WORLD, &requests[pending++]);
        else if (pattern == ACKNOWLEDGEMENTS || rank == 1)
            MPI_Recv(&values[i], 1, MPI_INT, 1 - rank, i, WORLD, MPI_STATUS_IGNORE);
        else if (pattern == WAITALL || (pattern == SEND_AFTER_ISENDS && i < count - 1))
            MPI_Isend(&value, 1, MPI_INT, 1, i, WORLD, &requests[pending++]);
        else
            MPI_Send(&value, 1, MPI_INT, 1, i, WORLD);
    }
    if (pattern != SEND_AFTER_ISENDS)
        MPI_Waitall(pending, requests, MPI_STATUSES_IGNORE);
    if (rank == 0)
        raise(SIGSTOP);
    MPI_Waitall(pending, requests, MPI_STATUSES_IGNORE);
}

static void wake(int pid)
{
    MPI_Request awake;
    int over = 0;
    MPI_Ibarrier(WORLD, &awake);
    for (; !over; MPI_Test(&awake, &over, MPI_STATUS_IGNORE))
        if (rank == 1)
            kill(pid, SIGCONT);
}

/* The argument is the longest row of MPI_Isend that a blocking send may follow. */
int main(int argc, char **argv)
{
    start();
    int pid = getpid(), isends = argc > 1 ? atoi(argv[1]) : ROW;
    CHECK(isends < MOST, "too long a row");
    MPI_Bcast(&pid, 1, MPI_INT, 0, WORLD);
    for (int pattern = 0; pattern < PATTERNS; pattern++)
        for (int count = 2; count <= (pattern == SEND_AFTER_ISENDS ? isends + 1 : ROW); count++) {
            calls(pattern, count);
            wake(pid);
            MPI_Barrier(WORLD);
        }
    return finish();
}
