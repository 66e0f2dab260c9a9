/* What a job of N ranks costs. All but init_N are taken after 20 all-to-alls of 1 KiB.
 *   init_N        milliseconds in MPI_Init, mean of the ranks
 *   private_N     KiB of anonymous memory, mean of the ranks, without this program's buffers
 *   shared_N      KiB of shared memory in use on the hosts, divided by the ranks
 *   poll_N        nanoseconds for an MPI_Iprobe that finds nothing, while the others sleep
 *   quiet_lat_N   lat_8 between ranks 0 and 1, while the others sleep */
#include "measure.h"
#include "crowd.h"

enum { BLOCK = 1024, EXCHANGES = 20, REPEATS = 9 };

static void all_to_all(void) {
    size_t all = (size_t)ranks * BLOCK;
    char *blocks = mmap(NULL, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Request *r = calloc(2 * ranks, sizeof *r);
    require(blocks != MAP_FAILED && r, "out of memory");
    for (int i = 0; i < EXCHANGES; i++) {
        for (int p = 0; p < ranks; p++) MPI_Irecv(blocks + p * BLOCK, BLOCK, MPI_BYTE, p, 2, MPI_COMM_WORLD, r + p);
        for (int p = 0; p < ranks; p++)
            MPI_Isend(out, BLOCK, MPI_BYTE, (rank + p) % ranks, 2, MPI_COMM_WORLD, r + ranks + p);
        for (int p = 0; p < 2 * ranks; p++) await(r + p);
    }
    for (int p = 0; p < ranks; p++) require(!memcmp(blocks + p * BLOCK, out, BLOCK), "wrong data");
    munmap(blocks, all), free(r);
}

/* The third best of nine timings, with naps between them for a virtual CPU to be placed anew. */
static double typical(void (*work)(int, long), long n) {
    double t[REPEATS];
    for (int i = 0; i < REPEATS; i++) usleep(5000), work(8, n / 10), t[i] = timed(work, 8, n) / n;
    return nth_least(t, REPEATS, REPEATS / 3 - 1);
}

/* Rank 0 holds `lock`, on which all but the first two ranks sleep. */
static void while_others_sleep(int lock) {
    if (rank > 1) {
        while (flock(lock, LOCK_SH)) {}
        return;
    }
    usleep(20000);
    double latency = typical(pingpong, 1000) / 2, poll = typical(probes, 5000);
    verify(8, 1);
    if (rank == 0) printf("quiet_lat_%d %.4f\npoll_%d %.1f\n", ranks, latency * 1e6, ranks, poll * 1e9);
}

int main(int argc, char **argv) {
    lengthen_naps();
    double start = clock_seconds(CLOCK_MONOTONIC), own[3], sum[3];
    MPI_Request reduction;
    join(argc, argv, MPI_THREAD_SINGLE);
    own[0] = (clock_seconds(CLOCK_MONOTONIC) - start) * 1e3;
    arrivals = open_board();
    out = patterned(BLOCK), in = zeroed(8);
    int lock = open("board", O_RDONLY);
    if (rank == 0) require(!flock(lock, LOCK_EX), "cannot lock the file `board`");
    meet();
    all_to_all();
    meet();
    own[1] = share_of("Pss_Anon:"), own[2] = share_of("Pss_Shmem:");
    MPI_Ireduce(own, sum, 3, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD, &reduction);
    await(&reduction);
    meet();
    while_others_sleep(lock);
    close(lock);
    const char *names[] = {"init", "private", "shared"};
    for (int i = 0; rank == 0 && i < 3; i++) printf("%s_%d %.1f\n", names[i], ranks, sum[i] / ranks);
    if (rank == 0) unlink("board");
    return MPI_Finalize();
}
