/* The last rank dies by SIGKILL with long messages in flight to it and from it.
 * With the argument `survive` (ULFM) the others must get an error and go on talking. */
#include "program.h"

#include <signal.h>

enum { WORDS = 1 << 21 };

static void die_in_mid_transfer(uint64_t *out, uint64_t *in)
{
    MPI_Request requests[2];
    for (int peer = 0; peer < rank; peer++) {
        MPI_Probe(peer, 1, WORLD, MPI_STATUS_IGNORE);
        MPI_Isend(out, WORDS, MPI_UINT64_T, peer, 1, WORLD, &requests[0]);
    }
    MPI_Irecv(in, WORDS, MPI_UINT64_T, 0, 1, WORLD, &requests[1]);
    raise(SIGKILL);
}

static void survive(int victim)
{
    int to = (rank + 1) % victim, from = (rank + victim - 1) % victim;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    for (int round = 0; round < 50; round++)
        trade(WORLD, to, from, 1 << round % 18);
}

static void make_progress(void)
{
    int found;
    MPI_Iprobe(0, 2, WORLD, &found, MPI_STATUS_IGNORE);
}

/* MPI_Finalize can hang in the launcher's fence once a rank is dead. */
static void leave_together(int survivors)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    printf("rank %d survived\n", rank);
    fflush(stdout);
    meet_by_files(0, survivors, make_progress);
}

int main(int argc, char **argv)
{
    start();
    int victim = ranks - 1;
    bool tolerant = argc > 1 && !strcmp(argv[1], "survive");
    uint64_t *out = make_words(WORDS, rank), *in = make_words(WORDS, 0);
    for (int step = 1; step < ranks; step++)
        trade(WORLD, (rank + step) % ranks, (rank + ranks - step) % ranks, 1);
    if (rank == victim)
        die_in_mid_transfer(out, in);

    if (tolerant)
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int error = MPI_SUCCESS;
    for (int round = 0; round < 2 && error == MPI_SUCCESS; round++)
        error = MPI_Sendrecv(out, WORDS, MPI_UINT64_T, victim, 1, in, WORDS, MPI_UINT64_T, victim, 1,
                             WORLD, MPI_STATUS_IGNORE);
    CHECK(tolerant && error != MPI_SUCCESS, "talking to a dead rank gave error %d", error);
    survive(victim);
    leave_together(victim);
    return 0;
}
