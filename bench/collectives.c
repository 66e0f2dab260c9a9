/* Collectives on any number of ranks: microseconds for one call with N bytes a rank.
 *   barrier_0, allreduce_N, bcast_N (the root rotates), alltoall_N */
#include "measure.h"

static char *blocks_out, *blocks_in;

static void barriers(int size, long n) {
    (void)size;
    while (n--) MPI_Barrier(MPI_COMM_WORLD);
}

static void allreduces(int size, long n) {
    while (n--) MPI_Allreduce(out, in, size, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
}

static void bcasts(int size, long n) {
    for (long i = 0; i < n; i++) MPI_Bcast(in, size, MPI_BYTE, i % ranks, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void alltoalls(int size, long n) {
    while (n--) MPI_Alltoall(blocks_out, size, MPI_BYTE, blocks_in, size, MPI_BYTE, MPI_COMM_WORLD);
}

static double barrier(int size) { return seconds(barriers, size) * 1e6; }

static double spread(void (*work)(int, long), int size) {
    if (rank == 0) memcpy(in, out, size);
    double time = seconds(work, size) * 1e6;
    verify(size, 1);
    return time;
}

static double allreduce(int size) { return spread(allreduces, size); }
static double bcast(int size) { return spread(bcasts, size); }

static double alltoall(int size) {
    size_t all = (size_t)ranks * size;
    blocks_out = patterned(all), blocks_in = zeroed(all);
    double time = seconds(alltoalls, size) * 1e6;
    for (size_t at = 0; at < all; at += size)
        require(!memcmp(blocks_in + at, blocks_out + (size_t)rank * size, size), "wrong data");
    free(blocks_out), free(blocks_in);
    return time;
}

int main(int argc, char **argv) {
    const struct family families[] = {
        {"barrier", barrier, 0, 0}, {"allreduce", allreduce, 1, 1}, {"bcast", bcast, 1, 1},
        {"alltoall", alltoall, 0, 0}, {0}};
    return run(argc, argv, families, NULL);
}
