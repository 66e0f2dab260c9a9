/* A rank that waits in MPI_Recv while its peer sleeps for N milliseconds.
 *   blocked_N   the CPU that it uses meanwhile, in percent of a core
 *   wake_N      the round trip that ends the wait, in microseconds */
#include "measure.h"

/* Returns how long the round trip took; for rank 1 that includes the wait. */
static double late_round_trip(int milliseconds) {
    pingpong(8, 1);
    if (rank == 0) usleep(milliseconds * 1000);
    return timed(pingpong, 8, 1);
}

static double blocked(int milliseconds) {
    pingpong(8, 1);
    double cpu = clock_seconds(CLOCK_PROCESS_CPUTIME_ID), waited = late_round_trip(milliseconds);
    double percent = 100 * (clock_seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu) / waited;
    MPI_Bcast(&percent, 1, MPI_DOUBLE, 1, MPI_COMM_WORLD);
    return percent;
}

static double wake(int milliseconds) {
    double t[TIMINGS];
    for (int i = 0; i < TIMINGS; i++) t[i] = late_round_trip(milliseconds);
    return nth_least(t, TIMINGS, TIMINGS / 2) * 1e6;
}

int main(int argc, char **argv) {
    const struct family families[] = {{"blocked", blocked, 0, 0}, {"wake", wake, 0, 0}, {0}};
    return run(argc, argv, families, NULL);
}
