/* ending FATE: rank 0 finalizes with more short sends under way than any link holds. It needs
 * async_mpi_finalize, so that no fence holds the ranks together. With `unwanted`, rank 1 has
 * finalized without receiving them. With `late`, it stays outside MPI until a file named `go`
 * appears, and then receives them all. */
#include "program.h"

enum { MESSAGES = 2500, WORDS = 1000 };

static void nap(void)
{
    usleep(1000);
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 2, "needs a fate");
    bool late = !strcmp(argv[1], "late");
    uint64_t *words = make_words(MESSAGES * WORDS, rank);
    trade(WORLD, next, prev, 1);
    meet_by_files(0, 2, nap);
    for (int i = 0; rank == 0 && i < MESSAGES; i++) {
        MPI_Request request;
        MPI_Isend(words + i * WORDS, WORDS, MPI_UINT64_T, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    meet_by_files(1, 2, nap);
    if (rank == 1 && late) {
        while (access("go", F_OK))
            nap();
        for (int i = 0; i < MESSAGES; i++)
            MPI_Recv(words + i * WORDS, WORDS, MPI_UINT64_T, 0, 0, WORLD, MPI_STATUS_IGNORE);
        check_words(words, MESSAGES * WORDS, 0);
    }
    if (rank == 1)
        MPI_Finalize();
    if (!late)
        meet_by_files(2, 2, nap);
    return rank == 0 ? finish() : 0;
}
