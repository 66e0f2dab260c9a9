/* Rank 0 leaves its process id in the file `waiting`, and waits for a message with tag 77, which
 * rank 1 sends once the file `go` appears. */
#include "program.h"

int main(void)
{
    start();
    trade(WORLD, next, prev, 1);
    if (rank == 0) {
        MPI_Request request;
        MPI_Irecv(NULL, 0, MPI_BYTE, 1, 77, WORLD, &request);
        FILE *file = fopen("waiting", "we");
        CHECK(file && fprintf(file, "%d\n", getpid()) > 0 && !fclose(file), "cannot write a file");
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else if (rank == 1) {
        while (access("go", F_OK) != 0)
            usleep(10000);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 77, WORLD);
    }
    return finish();
}
