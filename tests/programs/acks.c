/* Rank 1 receives rank 0's synchronous and long messages while its own way to rank 0 is full, and
 * leaves MPI. Rank 0's sends have to complete without it. */
#include "program.h"

enum { SENDS = 400, LONG = 1 << 15, BACKLOG = 3000, SHORT = 100 };

static void nap(void)
{
    usleep(200);
}

static int length(int message)
{
    return message % 100 ? 1 : LONG;
}

int main(void)
{
    static MPI_Request requests[BACKLOG];
    start();
    uint64_t *words = make_words(LONG, rank + 1), *in = make_words(LONG, 0);
    for (int i = 0; i < 100; i++)
        trade(WORLD, next, prev, SHORT);
    if (rank == 0)
        for (int i = 0; i < SENDS; i++)
            MPI_Issend(words, length(i), MPI_UINT64_T, 1, 1, WORLD, &requests[i]);
    /* It follows those on their way, so that all of them have arrived. */
    trade(WORLD, next, prev, 1);
    MPI_Barrier(WORLD);
    meet_by_files(1, 2, nap);
    if (rank == 1) {
        for (int i = 0; i < BACKLOG; i++)
            MPI_Isend(words, SHORT, MPI_UINT64_T, 0, 2, WORLD, &requests[i]);
        for (int i = 0; i < SENDS; i++) {
            MPI_Recv(in, length(i), MPI_UINT64_T, 0, 1, WORLD, MPI_STATUS_IGNORE);
            check_words(in, length(i), 1);
        }
    }
    meet_by_files(2, 2, nap);
    if (rank == 0)
        MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
    meet_by_files(3, 2, nap);
    for (int i = 0; rank == 0 && i < BACKLOG; i++) {
        MPI_Recv(in, SHORT, MPI_UINT64_T, 1, 2, WORLD, MPI_STATUS_IGNORE);
        check_words(in, SHORT, 2);
    }
    if (rank == 1)
        MPI_Waitall(BACKLOG, requests, MPI_STATUSES_IGNORE);
    return finish();
}
