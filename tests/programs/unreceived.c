/* Arguments: COUNT LENGTH [go | flood]. Rank 1 sends so many messages before rank 0 receives any.
 * By default the sends are blocking, and all return before a barrier that precedes the receives.
 * With "go", rank 0 waits inside MPI for a file of that name instead. With "flood", they are
 * non-blocking and rank 0 receives at once. */
#include "program.h"

int main(int argc, char **argv)
{
    start();
    int count = atoi(argv[1]), words = (atoi(argv[2]) + 7) / 8, found;
    bool go = argc > 3 && !strcmp(argv[3], "go"), flood = argc > 3 && !go;
    uint64_t *data = make_words(count + words, 1), *got = make_words(words, 0);
    MPI_Request *requests = malloc(count * sizeof *requests);
    for (int i = 0; rank == 1 && i < count; i++)
        if (flood)
            MPI_Isend(data + i, words, MPI_UINT64_T, 0, 1, WORLD, &requests[i]);
        else
            MPI_Send(data + i, words, MPI_UINT64_T, 0, 1, WORLD);
    if (rank == 1 && flood)
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    if (argc <= 3)
        MPI_Barrier(WORLD);
    while (rank == 0 && go && access("go", F_OK))
        MPI_Iprobe(1, 2, WORLD, &found, MPI_STATUS_IGNORE);
    for (int i = 0; rank == 0 && i < count; i++) {
        MPI_Recv(got, words, MPI_UINT64_T, 1, 1, WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(got, data + i, words * sizeof *got), "message %d is wrong", i);
    }
    return finish();
}
