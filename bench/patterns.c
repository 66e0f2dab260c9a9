/* Less convenient traffic between two ranks.
 *   both_mmsgs_N    million messages a second, both ranks sending at once, directions summed
 *   both_gbytes_N   the same, in GB a second
 *   strided_N       half a round trip of N bytes in blocks of 64 that lie 128 apart, in microseconds
 *   face_N          the same for the face of a cube of doubles with ghost cells, no two of them adjacent
 *   cold_N          the same for contiguous buffers last touched 128 MiB of traffic ago
 *   unexpected_N    lat_8 with N other messages waiting to be received */
#include "measure.h"

enum { BLOCK = 64, POOL = 64 << 20, IN_FLIGHT = 8 << 20 };
static MPI_Datatype vector;
static char *pool_out, *pool_in;
static size_t cold_at;

static int window_for(int size) { return size <= IN_FLIGHT / WINDOW ? WINDOW : (IN_FLIGHT - 1) / size + 1; }

static void exchange(int size, long n) {
    MPI_Request r[2 * WINDOW];
    int window = window_for(size);
    for (long i = 0; i < n; i++) {
        for (int w = 0; w < window; w++)
            MPI_Irecv(pool_in + (size_t)w * size, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, r + w);
        for (int w = 0; w < window; w++) MPI_Isend(out, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, r + window + w);
        MPI_Waitall(2 * window, r, MPI_STATUSES_IGNORE);
    }
}

static double both_rate(int size) {
    int window = window_for(size);
    require(size <= POOL, "both_* goes up to 64 MiB");
    memset(pool_in, 0, (size_t)window * size);
    double rate = 2 * window / seconds(exchange, size) / 1e6;
    for (int w = 0; w < window; w++) require(!memcmp(pool_in + (size_t)w * size, out, size), "wrong data");
    return rate;
}

static double both_bandwidth(int size) { return both_rate(size) * size / 1e3; }

static void strided_echo(int size, long n) {
    (void)size;
    for (long i = 0; i < n; i++) round_trip(in, in, 1, vector);
}

static double strided(int size) {
    static const char gap[BLOCK];
    require(size % BLOCK == 0, "strided_N needs a multiple of 64");
    MPI_Type_vector(size / BLOCK, BLOCK, 2 * BLOCK, MPI_BYTE, &vector);
    MPI_Type_commit(&vector);
    if (rank == 0) memcpy(in, out, 2 * (size_t)size);
    double time = one_way(strided_echo, size);
    for (size_t at = 0; rank == 1 && at < 2 * (size_t)size; at += 2 * BLOCK)
        require(!memcmp(in + at, out + at, BLOCK) && !memcmp(in + at + BLOCK, gap, BLOCK), "wrong data");
    memset(in, 0, 2 * (size_t)size);
    MPI_Type_free(&vector);
    return time;
}

static void face_echo(int size, long n) {
    (void)size;
    for (long i = 0; i < n; i++) round_trip(pool_in, pool_in, 1, vector);
}

static double face(int size) {
    int side = 1;
    while (side * side * 8 < size) side++;
    int all = side + 2;
    size_t cells = (size_t)all * all * all, filled = 0;
    require(side * side * 8 == size && cells * 8 <= POOL, "face_N needs 8 times a square, up to 320000");
    MPI_Type_create_subarray(3, (int[]){all, all, all}, (int[]){side, side, 1}, (int[]){1, 1, 1}, MPI_ORDER_C,
                             MPI_DOUBLE, &vector);
    MPI_Type_commit(&vector);
    double *cube = (double *)pool_in;
    for (size_t at = 0; at < cells; at++) cube[at] = rank == 0 ? at : 0;
    double time = one_way(face_echo, size);
    for (size_t at = 1; rank == 1 && at < cells; at++) {
        require(cube[at] == 0 || (cube[at] == at && at % all == 1), "wrong data");
        filled += cube[at] != 0;
    }
    require(rank == 0 || filled * 8 == (size_t)size, "wrong data");
    MPI_Type_free(&vector);
    return time;
}

static void cold_pingpong(int size, long n) {
    for (long i = 0; i < n; i++) {
        cold_at += (size + 4095) / 4096 * 4096;
        if (cold_at + size > POOL) cold_at = 0;
        round_trip(pool_out + cold_at, pool_in + cold_at, size, MPI_BYTE);
    }
}

static double cold(int size) {
    require(size <= POOL, "cold_N goes up to 64 MiB");
    /* Passing over both pools from end to end leaves their beginnings out of the caches. */
    memset(pool_in, 0, POOL);
    require(!memchr(pool_out, 0, POOL), "wrong data");
    cold_at = 0;
    double time = one_way(cold_pingpong, size);
    require(!memcmp(pool_in + cold_at, pool_out + cold_at, size), "wrong data");
    return time;
}

static double unexpected(int depth) {
    MPI_Request *waiting = calloc(depth, sizeof *waiting);
    for (int i = 0; i < depth; i++) MPI_Isend(out, 1, MPI_BYTE, peer, 100 + i, MPI_COMM_WORLD, waiting + i);
    double time = one_way(pingpong, 8);
    for (int i = 0; i < depth; i++) {
        char got = 0;
        MPI_Recv(&got, 1, MPI_BYTE, peer, 100 + i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        require(got == *out, "wrong data");
    }
    MPI_Waitall(depth, waiting, MPI_STATUSES_IGNORE);
    verify(8, 1);
    free(waiting);
    return time;
}

int main(int argc, char **argv) {
    const struct family families[] = {
        {"both_mmsgs", both_rate, 1, 0}, {"both_gbytes", both_bandwidth, 1, 0}, {"strided", strided, 2, 2},
        {"face", face, 0, 0}, {"cold", cold, 0, 0}, {"unexpected", unexpected, 0, 0}, {0}};
    join(argc, argv, MPI_THREAD_SINGLE);
    pool_out = patterned(POOL), pool_in = zeroed(POOL);
    measure(argc, argv, families, NULL);
    return MPI_Finalize();
}
