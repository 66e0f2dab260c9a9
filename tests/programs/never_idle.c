/* Rank 0 makes only blocking calls that are answered at once, until rank 1 has seen the end of an
 * MPI_Comm_idup, whose steps only Open MPI's own progress takes. */
#include "program.h"

int main(void)
{
    start();
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_idup(WORLD, &comm, &request);
    for (int over = 0; !over;) {
        if (rank == 0) {
            MPI_Send(NULL, 0, MPI_INT, 1, 1, WORLD);
            MPI_Recv(&over, 1, MPI_INT, 1, 1, WORLD, MPI_STATUS_IGNORE);
        } else {
            MPI_Test(&request, &over, MPI_STATUS_IGNORE);
            MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(&over, 1, MPI_INT, 0, 1, WORLD);
        }
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Comm_free(&comm);
    return finish();
}
