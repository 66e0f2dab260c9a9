/* What applications do, on any number of ranks: microseconds for one step with N bytes, on the
 * slowest rank. Every buffer is written before it is sent and read after it arrives, as a solver's is.
 *   halo_N       an exchange with both neighbours in a ring
 *   restart_N    the same with persistent requests
 *   shift_N      MPI_Sendrecv around the ring
 *   barrier_0, allreduce_N, iallreduce_N, bcast_N (the root rotates), allgather_N, alltoall_N
 *   solver_N     the messages of a conjugate-gradient step: a halo and two dot products
 *   poll_0       an MPI_Iprobe that finds nothing, in nanoseconds
 *   leftover_N   what MPI_Waitall still takes after the ranks were away for 20 ms
 *   counter_8    a fetch-and-add on the next rank, and its flush */
#include "measure.h"
#include "window.h"

enum { LINE = 64 / sizeof(double), WARM_UP = 20 };
static int left, right;
static double *mine, *theirs, stamp;
static MPI_Request persistent[4];
static long added;

/* Writing and reading one word of each cache line moves the lines, and costs little else. */
static void produce(double *data, int words) {
    for (int i = 0; i < words; i += LINE) data[i] = stamp;
}

static void consume(const double *data, int words, double each) {
    double sum = 0;
    for (int i = 0; i < words; i += LINE) sum += data[i];
    require(sum == each * ((words + LINE - 1) / LINE), "wrong data");
}

static void halo(int words) {
    MPI_Request r[4];
    MPI_Irecv(theirs, words, MPI_DOUBLE, left, 1, MPI_COMM_WORLD, r);
    MPI_Irecv(theirs + words, words, MPI_DOUBLE, right, 2, MPI_COMM_WORLD, r + 1);
    produce(mine, words), MPI_Isend(mine, words, MPI_DOUBLE, right, 1, MPI_COMM_WORLD, r + 2);
    produce(mine + words, words), MPI_Isend(mine + words, words, MPI_DOUBLE, left, 2, MPI_COMM_WORLD, r + 3);
    MPI_Waitall(4, r, MPI_STATUSES_IGNORE);
    consume(theirs, words, stamp), consume(theirs + words, words, stamp);
}

static void restart(int words) {
    produce(mine, words), produce(mine + words, words);
    MPI_Startall(4, persistent), MPI_Waitall(4, persistent, MPI_STATUSES_IGNORE);
    consume(theirs, words, stamp), consume(theirs + words, words, stamp);
}

static void shift(int words) {
    produce(mine, words);
    MPI_Sendrecv(mine, words, MPI_DOUBLE, right, 3, theirs, words, MPI_DOUBLE, left, 3, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    consume(theirs, words, stamp);
}

static void barrier(int words) { (void)words, MPI_Barrier(MPI_COMM_WORLD); }

static void allreduce(int words) {
    produce(mine, words);
    MPI_Allreduce(mine, theirs, words, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    consume(theirs, words, stamp * ranks);
}

static void iallreduce(int words) {
    MPI_Request r;
    produce(mine, words);
    MPI_Iallreduce(mine, theirs, words, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &r), MPI_Wait(&r, MPI_STATUS_IGNORE);
    consume(theirs, words, stamp * ranks);
}

/* The root moves on each time, so that no rank can run ahead. */
static void bcast(int words) {
    int root = (long)stamp % ranks;
    if (rank == root) produce(theirs, words);
    MPI_Bcast(theirs, words, MPI_DOUBLE, root, MPI_COMM_WORLD);
    consume(theirs, words, stamp);
}

static void consume_from_all(int words) {
    for (int from = 0; from < ranks; from++) consume(theirs + (size_t)from * words, words, stamp);
}

static void allgather(int words) {
    produce(mine, words);
    MPI_Allgather(mine, words, MPI_DOUBLE, theirs, words, MPI_DOUBLE, MPI_COMM_WORLD);
    consume_from_all(words);
}

static void alltoall(int words) {
    for (int to = 0; to < ranks; to++) produce(mine + (size_t)to * words, words);
    MPI_Alltoall(mine, words, MPI_DOUBLE, theirs, words, MPI_DOUBLE, MPI_COMM_WORLD);
    consume_from_all(words);
}

static void solver(int words) { halo(words), allreduce(1), allreduce(1); }

static void probe(int words) {
    int found;
    (void)words, MPI_Iprobe(MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
    require(!found, "a message came from nowhere");
}

static void add(int words) {
    long one = 1, before;
    (void)words, MPI_Fetch_and_op(&one, &before, MPI_LONG, right, 0, MPI_SUM, window), MPI_Win_flush(right, window);
    require(before == added++, "wrong data");
}

static double on_slowest(double time) {
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return time;
}

/* Seconds for one of n steps. */
static double steps(void (*step)(int), int words, long n) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < n; i++) stamp = stamp < 1e6 ? stamp + 1 : 1, step(words);
    return on_slowest((MPI_Wtime() - start) / n);
}

/* The words that a reduction finds between the stamps are zeroes, which no processor is slow to add. */
static int words_in(int size) {
    require(size % sizeof(double) == 0, "sizes are multiples of 8");
    mine = memset(out, 0, size), theirs = (double *)in;
    return size / sizeof(double);
}

static double microseconds(void (*step)(int), int size) {
    double t[TIMINGS], once;
    int words = words_in(size);
    long n = 2;
    steps(step, words, WARM_UP);
    while ((once = steps(step, words, n)) * n < slice / 4) n *= 4;
    for (int i = 0; i < TIMINGS; i++) t[i] = steps(step, words, slice / once + 1);
    return nth_least(t, TIMINGS, TIMINGS / 2) * 1e6;
}

#define FIGURE(step) static double time_##step(int size) { return microseconds(step, size); }
FIGURE(halo) FIGURE(shift) FIGURE(barrier) FIGURE(allreduce) FIGURE(iallreduce) FIGURE(bcast)
FIGURE(allgather) FIGURE(alltoall) FIGURE(solver)

static double time_poll(int size) { return microseconds(probe, size) * 1e3; }

static double time_restart(int size) {
    int words = words_in(size);
    MPI_Recv_init(theirs, words, MPI_DOUBLE, left, 1, MPI_COMM_WORLD, persistent);
    MPI_Recv_init(theirs + words, words, MPI_DOUBLE, right, 2, MPI_COMM_WORLD, persistent + 1);
    MPI_Send_init(mine, words, MPI_DOUBLE, right, 1, MPI_COMM_WORLD, persistent + 2);
    MPI_Send_init(mine + words, words, MPI_DOUBLE, left, 2, MPI_COMM_WORLD, persistent + 3);
    double time = microseconds(restart, size);
    for (int i = 0; i < 4; i++) MPI_Request_free(persistent + i);
    return time;
}

static double time_leftover(int size) {
    double t[TIMINGS];
    int words = words_in(size);
    for (int i = 0; i < TIMINGS; i++) {
        MPI_Request r[2];
        stamp++, produce(mine, words), MPI_Barrier(MPI_COMM_WORLD);
        MPI_Irecv(theirs, size, MPI_BYTE, left, 4, MPI_COMM_WORLD, r);
        MPI_Isend(mine, size, MPI_BYTE, right, 4, MPI_COMM_WORLD, r + 1);
        usleep(20000);
        double start = MPI_Wtime();
        MPI_Waitall(2, r, MPI_STATUSES_IGNORE);
        double time = MPI_Wtime() - start;
        consume(theirs, words, stamp);
        t[i] = on_slowest(time);
    }
    return nth_least(t, TIMINGS, TIMINGS / 2) * 1e6;
}

static double time_counter(int size) {
    static long word;
    char *memory = (char *)&word;
    word = added = 0;
    if (!open_window(CREATE, sizeof word, &memory)) return UNSUPPORTED;
    MPI_Win_lock_all(0, window);
    double time = microseconds(add, size);
    MPI_Win_unlock_all(window), MPI_Win_free(&window);
    return time;
}

int main(int argc, char **argv) {
    join(argc, argv, MPI_THREAD_SINGLE);
    left = (rank + ranks - 1) % ranks, right = (rank + 1) % ranks;
    const struct family families[] = {
        {"halo", time_halo, 2, 2}, {"restart", time_restart, 2, 2}, {"shift", time_shift, 1, 1},
        {"barrier", time_barrier, 1, 1}, {"allreduce", time_allreduce, 1, 1}, {"iallreduce", time_iallreduce, 1, 1},
        {"bcast", time_bcast, 1, 1}, {"allgather", time_allgather, 1, ranks}, {"alltoall", time_alltoall, ranks, ranks},
        {"solver", time_solver, 2, 2}, {"poll", time_poll, 1, 1}, {"leftover", time_leftover, 1, 1},
        {"counter", time_counter, 1, 1}, {0}};
    measure(argc, argv, families, NULL);
    return MPI_Finalize();
}
