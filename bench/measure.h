/* What the MPI benchmarks share. Each is run as `PROGRAM [SLICE [FIGURE...]]`, where a figure is
 * FAMILY_NUMBER and SLICE is the length of one timing in seconds, and prints "figure value" lines. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64, TIMINGS = 5 };
static int rank, ranks, peer;
static char *out, *in;
static double slice = 0.02;

struct family {
    const char *name;
    /* Returns the figure, or UNSUPPORTED if this MPI cannot do what it measures. */
    double (*measure)(int number);
    /* How many times that number of bytes `out` and `in` have to hold. */
    int sent, received;
};
#define UNSUPPORTED (-1.0)

static inline void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "%s\n", complaint);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static inline double clock_seconds(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static inline int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double nth_least(double *values, int count, int index) {
    qsort(values, count, sizeof *values, ascending);
    return values[index];
}

static inline double timed(void (*work)(int, long), int size, long n) {
    double start = MPI_Wtime();
    work(size, n);
    return MPI_Wtime() - start;
}

/* Median seconds per iteration over TIMINGS timings of about one slice each. */
static inline double seconds(void (*work)(int, long), int size) {
    double t[TIMINGS], once;
    long n = 1;
    work(size, 2);
    for (;; n *= 4) {
        once = timed(work, size, n);
        MPI_Bcast(&once, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        if (once > slice / 4) break;
    }
    n = n * slice / once + 1;
    for (int i = 0; i < TIMINGS; i++) t[i] = timed(work, size, n) / n;
    return nth_least(t, TIMINGS, TIMINGS / 2);
}

/* Half a round trip, in microseconds. */
static inline double one_way(void (*round_trips)(int, long), int size) {
    return seconds(round_trips, size) / 2 * 1e6;
}

static inline void round_trip(const char *from, char *to, int count, MPI_Datatype type) {
    if (rank == 0) MPI_Send(from, count, type, peer, 1, MPI_COMM_WORLD);
    MPI_Recv(to, count, type, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(from, count, type, peer, 1, MPI_COMM_WORLD);
}

static inline void pingpong(int size, long n) {
    for (long i = 0; i < n; i++) round_trip(out, in, size, MPI_BYTE);
}

/* Rank 0 keeps WINDOW sends in flight, and rank 1 acknowledges each window. */
static inline void stream(int size, long n) {
    MPI_Request r[WINDOW];
    for (long i = 0; i < n; i++) {
        for (int w = 0; w < WINDOW; w++) {
            if (rank == 0) MPI_Isend(out, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, r + w);
            else MPI_Irecv(in + (size_t)w * size, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, r + w);
        }
        MPI_Waitall(WINDOW, r, MPI_STATUSES_IGNORE);
        if (rank == 0) MPI_Recv(in, 0, MPI_BYTE, peer, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else MPI_Send(out, 0, MPI_BYTE, peer, 3, MPI_COMM_WORLD);
    }
}

/* Rank 1 must hold that many copies of what rank 0 sent; clears them for the next figure. */
static inline void verify(size_t size, int copies) {
    for (int i = 0; rank == 1 && i < copies; i++) require(!memcmp(in + i * size, out, size), "wrong data");
    memset(in, 0, copies * size);
}

/* Million messages a second. */
static inline double message_rate(int size) {
    double rate = WINDOW / seconds(stream, size) / 1e6;
    verify(size, WINDOW);
    return rate;
}

/* Page-aligned zeroes, already faulted in. */
static inline char *zeroed(size_t size) {
    char *buffer = aligned_alloc(4096, (size / 4096 + 1) * 4096);
    require(buffer != NULL, "out of memory");
    return memset(buffer, 0, size);
}

/* The same bytes on every rank, none of them zero. */
static inline char *patterned(size_t size) {
    enum { PERIOD = 251 };
    char *buffer = zeroed(size);
    for (size_t i = 0; i < size && i < PERIOD; i++) buffer[i] = 1 + i;
    for (size_t done = PERIOD; done < size; done *= 2)
        memcpy(buffer + done, buffer, done < size - done ? done : size - done);
    return buffer;
}

/* The number on a line of one of the kernel's files. */
static inline double kibibytes(const char *path, const char *field) {
    FILE *file = fopen(path, "r");
    char line[256];
    double value = -1;
    while (file && fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) value = atof(line + strlen(field));
    if (value < 0) fprintf(stderr, "%s in %s: ", field, path);
    require(value >= 0, "this kernel does not give that");
    fclose(file);
    return value;
}

/* The runner starts the contenders' jobs side by side and lets one measure at a time. The others
 * sleep here, on a file that it has locked. */
static inline void wait_at(const char *gate) {
    if (!getenv("FERRULE_BENCH_GATES")) return;
    int file = open(gate, O_RDONLY);
    require(file >= 0, "cannot open the runner's gate");
    printf("at %s\n", gate);
    fflush(stdout);
    while (flock(file, LOCK_SH)) {}
    close(file);
}

static inline const struct family *family_of(const char *figure, const struct family *families, int *number) {
    const char *split = strrchr(figure, '_');
    char rest;
    if (split && sscanf(split + 1, "%d%c", number, &rest) == 1 && *number >= 0)
        for (; families->name; families++)
            if (strlen(families->name) == (size_t)(split - figure) && !strncmp(families->name, figure, split - figure))
                return families;
    fprintf(stderr, "%s: ", figure);
    require(0, "no such figure; the head of this program's source lists them");
    return NULL;
}

static inline void join(int argc, char **argv, int thread_level) {
    int granted;
    MPI_Init_thread(&argc, &argv, thread_level, &granted);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    require(granted >= thread_level, "MPI_THREAD_MULTIPLE is not available");
    require(ranks >= 2, "this benchmark needs two ranks");
    peer = 1 - rank;
    if (argc > 1) slice = atof(argv[1]);
    require(slice > 0, "usage: PROGRAM [SLICE [FIGURE...]], with SLICE in seconds");
}

/* Measures the figures in `argv`, or else the `usual` ones. Both lists and `families` end in NULL. */
static inline void measure(int argc, char **argv, const struct family *families, char **usual) {
    char **figures = argc > 2 ? argv + 2 : usual;
    size_t sent = 8, received = 8;
    int number;
    require(figures != NULL, "usage: PROGRAM SLICE FIGURE...");
    for (char **figure = figures; *figure; figure++) {
        const struct family *family = family_of(*figure, families, &number);
        if ((size_t)family->sent * number > sent) sent = (size_t)family->sent * number;
        if ((size_t)family->received * number > received) received = (size_t)family->received * number;
    }
    out = patterned(sent), in = zeroed(received);
    wait_at("start");
    for (char **figure = figures; *figure; figure++) {
        const struct family *family = family_of(*figure, families, &number);
        double value = family->measure(number);
        if (rank == 0 && value != UNSUPPORTED) printf("%s %.4f\n", *figure, value), fflush(stdout);
    }
    wait_at("leave");
}

/* All of a program that needs no set-up of its own. */
static inline int run(int argc, char **argv, const struct family *families, char **usual) {
    join(argc, argv, MPI_THREAD_SINGLE);
    measure(argc, argv, families, usual);
    return MPI_Finalize();
}
