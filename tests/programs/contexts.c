/* Messages stay within their communicator, on two ranks: when its number is reused, and on Open
 * MPI 5 when the ranks number it differently. */
#include <mpi.h>
#include <stdio.h>

static int rank;

static void expect(MPI_Comm comm, int wanted)
{
    int got;
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
    if (got != wanted) {
        fprintf(stderr, "contexts: rank %d got %d in place of %d\n", rank, got, wanted);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void leftovers(void)
{
    for (int round = 0; round < 4; round++) {
        MPI_Comm comm;
        MPI_Comm_dup(MPI_COMM_WORLD, &comm);
        MPI_Send(&round, 1, MPI_INT, 1 - rank, 0, comm);
        MPI_Send(&round, 1, MPI_INT, 1 - rank, 1, comm);
        expect(comm, round);
        MPI_Probe(1 - rank, 1, comm, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
    }
}

static void from_groups(void)
{
#if OMPI_MAJOR_VERSION >= 5
    enum { COMMS = 4 };
    MPI_Comm skew, comms[COMMS];
    MPI_Group both;
    MPI_Comm_group(MPI_COMM_WORLD, &both);
    if (rank == 0)
        MPI_Comm_dup(MPI_COMM_SELF, &skew);
    for (int i = 0; i < COMMS - 1; i++) {
        char tag[] = {'a' + i, 0};
        MPI_Comm_create_from_group(both, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, comms + i);
    }
    MPI_Comm_dup(comms[0], comms + COMMS - 1);
    for (int i = 0; i < COMMS; i++)
        MPI_Send(&i, 1, MPI_INT, 1 - rank, 0, comms[i]);
    for (int i = COMMS - 1; i >= 0; i--) {
        expect(comms[i], i);
        MPI_Comm_free(comms + i);
    }
    if (rank == 0)
        MPI_Comm_free(&skew);
    MPI_Group_free(&both);
#endif
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    leftovers();
    from_groups();
    puts("passed");
    MPI_Finalize();
}
