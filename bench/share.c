/* Preloaded into a real program, this has rank 0 write two figures into the file `share`:
 *   run      milliseconds from MPI_Init's end to MPI_Finalize
 *   in_mpi   the percentage of that in the calls below, as the mean of the ranks
 * A call only sets a flag, which a thread looks at every millisecond: reading a clock twice would
 * cost more than many of the calls do. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static atomic_int inside, running;
static double began, samples, hits;
static pthread_t sampler;

static void *sample(void *unused) {
    while (usleep(1000), running) samples++, hits += inside;
    return unused;
}

static int begin(int status) {
    running = 1;
    if (pthread_create(&sampler, NULL, sample, NULL)) PMPI_Abort(MPI_COMM_WORLD, 1);
    began = PMPI_Wtime();
    return status;
}

int MPI_Init(int *argc, char ***argv) { return begin(PMPI_Init(argc, argv)); }

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *granted) {
    return begin(PMPI_Init_thread(argc, argv, wanted, granted));
}

int MPI_Finalize(void) {
    double run = PMPI_Wtime() - began, sums[2];
    int rank;
    running = 0;
    pthread_join(sampler, NULL);
    PMPI_Reduce((double[]){hits, samples}, sums, 2, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    FILE *file = rank == 0 ? fopen("share", "w") : NULL;
    if (file) fprintf(file, "run %.1f\nin_mpi %.1f\n", run * 1e3, 100 * sums[0] / sums[1]), fclose(file);
    return PMPI_Finalize();
}

/* Each argument of these is an integer or a pointer, and so travels as one word on a 64-bit Linux.
 * None has over 13, and words beyond a call's own are passed on unread. */
#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l, long m
#define WATCH(name)                                                            \
    int real_##name(WORDS) __asm__("PMPI_" #name);                             \
    int watched_##name(WORDS) __asm__("MPI_" #name);                           \
    int watched_##name(WORDS) {                                                \
        atomic_store_explicit(&inside, 1, memory_order_relaxed);               \
        int status = real_##name(a, b, c, d, e, f, g, h, i, j, k, l, m);       \
        atomic_store_explicit(&inside, 0, memory_order_relaxed);               \
        return status;                                                         \
    }

WATCH(Send) WATCH(Ssend) WATCH(Rsend) WATCH(Bsend) WATCH(Isend) WATCH(Issend) WATCH(Recv) WATCH(Irecv)
WATCH(Sendrecv) WATCH(Sendrecv_replace) WATCH(Start) WATCH(Startall) WATCH(Probe) WATCH(Iprobe)
WATCH(Wait) WATCH(Waitall) WATCH(Waitany) WATCH(Waitsome) WATCH(Test) WATCH(Testall) WATCH(Testany) WATCH(Testsome)
WATCH(Barrier) WATCH(Bcast) WATCH(Reduce) WATCH(Allreduce) WATCH(Reduce_scatter) WATCH(Scan) WATCH(Exscan)
WATCH(Gather) WATCH(Gatherv) WATCH(Allgather) WATCH(Allgatherv) WATCH(Scatter) WATCH(Scatterv)
WATCH(Alltoall) WATCH(Alltoallv) WATCH(Ibarrier) WATCH(Ibcast) WATCH(Iallreduce)
WATCH(Comm_dup) WATCH(Comm_split) WATCH(Comm_create) WATCH(Comm_free)
WATCH(Win_create) WATCH(Win_allocate) WATCH(Win_free) WATCH(Win_fence) WATCH(Win_sync) WATCH(Win_lock) WATCH(Win_unlock)
WATCH(Win_lock_all) WATCH(Win_unlock_all) WATCH(Win_flush) WATCH(Win_flush_all) WATCH(Win_flush_local)
WATCH(Win_flush_local_all) WATCH(Put) WATCH(Get) WATCH(Accumulate) WATCH(Get_accumulate) WATCH(Fetch_and_op)
WATCH(Compare_and_swap) WATCH(Rput) WATCH(Rget) WATCH(Raccumulate) WATCH(Rget_accumulate)
