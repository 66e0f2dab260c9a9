/* Rank 0 leaves its process id in the file `waiting`, and waits for a message with tag 77, which
 * rank 1 sends once the file `go` appears. Meanwhile a message with tag 5 lies unexpected at rank 0,
 * whose send with tag 6 is not received, and any further ranks wait in a scan. */
#include "program.h"

int main(void)
{
    start();
    int sum;
    if (rank == 1)
        MPI_Send(NULL, 0, MPI_BYTE, 0, 5, WORLD);
    if (rank < 2)
        trade(WORLD, !rank, !rank, 1);
    if (rank == 0) {
        MPI_Request requests[2];
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, 77, WORLD, requests);
        MPI_Issend(NULL, 0, MPI_BYTE, 1, 6, WORLD, requests + 1);
        FILE *file = fopen("waiting", "we");
        CHECK(file && fprintf(file, "%d\n", getpid()) > 0 && !fclose(file), "cannot write a file");
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Recv(NULL, 0, MPI_BYTE, 1, 5, WORLD, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        while (access("go", F_OK) != 0)
            usleep(10000);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 77, WORLD);
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 6, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Scan(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    return finish();
}
