/* idle [SECONDS]: a rank that is blocked in a receive for so long uses under 5% of a core. */
#include "program.h"

#include <time.h>

static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv)
{
    start();
    trade(WORLD, next, prev, 1);
    double cpu = cpu_seconds(), wall = MPI_Wtime();
    if (rank == 0) {
        sleep(argc > 1 ? atoi(argv[1]) : 2);
        for (int to = 1; to < ranks; to++)
            MPI_Send(NULL, 0, MPI_INT, to, 1, WORLD);
    } else {
        MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
        double share = (cpu_seconds() - cpu) / (MPI_Wtime() - wall);
        CHECK(share < 0.05, "waiting used %.1f%% of a core", 100 * share);
    }
    trade(WORLD, next, prev, 1 << 17);
    return finish();
}
