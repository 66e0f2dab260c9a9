/* What a host of N ranks does, counted and not timed. The ranks exchange 1 KiB with the 26 neighbours
 * of a periodic three-dimensional stencil, then with all ranks, then as a stencil again. For each
 * PATTERN (stencil, dense, again), after a warm-up and as the mean of the ranks:
 *   PATTERN_memory_N   KiB of anonymous and shared memory, without this program's buffers
 * And from Ferrule's counters:
 *   PATTERN_fast_N     the percentage of messages that went through a ring
 *   PATTERN_stalls_N   the percentage that waited for room
 *   PATTERN_atomics_N  the most atomic operations on shared cache lines that a message can have taken
 *   PATTERN_lines_N    the cache lines that an idle poll reads */
#include "measure.h"
#include "crowd.h"

enum { BLOCK = 1024, WARM_UP = 80, STEPS = 20, IDLE_POLLS = 500, ATOMICS_IN_INBOX = 4 };
enum { SENT, THROUGH_INBOX, STALLS, LINES, COUNTERS };
static MPI_T_pvar_session session;
static MPI_T_pvar_handle handles[COUNTERS];

/* Leaves the handles null if this MPI has no such counters. */
static void find_counters(void) {
    const char *names[] = {"sent", "through_inbox", "stalls", "polled_lines"};
    int ignored, index;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &ignored), MPI_T_pvar_session_create(&session);
    for (int i = 0; i < 2 * COUNTERS; i++) {
        char name[64];
        sprintf(name, "%s_shm_%s", i < COUNTERS ? "btl_mx" : "pml_ferrule", names[i % COUNTERS]);
        for (int class = MPI_T_PVAR_CLASS_STATE; class <= MPI_T_PVAR_CLASS_GENERIC; class++)
            if (MPI_T_pvar_get_index(name, class, &index) == MPI_SUCCESS)
                MPI_T_pvar_handle_alloc(session, index, NULL, handles + i % COUNTERS, &ignored);
    }
}

static double counter(int which) {
    unsigned long long value = 0;
    if (handles[which]) MPI_T_pvar_read(session, handles[which], &value);
    return value;
}

/* The grid is laid over the ranks in their order and wraps, so any number of ranks will do. */
static int stencil(int *offsets) {
    int side = 1, count = 0;
    while ((side + 1) * (side + 1) * (side + 1) <= ranks) side++;
    for (int i = 0; i < 27; i++)
        if (i != 13) offsets[count++] = (i % 3 - 1) + (i / 3 % 3 - 1) * side + (i / 9 - 1) * side * side + 27 * ranks;
    return count;
}

static int dense(int *offsets) {
    for (int i = 1; i < ranks; i++) offsets[i - 1] = i;
    return ranks - 1;
}

/* The idle polls stand for the waits that a rank with a core of its own would spin through. */
static void exchange(const int *offsets, int count, int steps) {
    size_t all = (size_t)count * BLOCK;
    char *blocks = mmap(NULL, all, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Request r[2 * count];
    require(blocks != MAP_FAILED, "out of memory");
    while (steps--) {
        for (int i = 0; i < count; i++)
            MPI_Irecv(blocks + i * BLOCK, BLOCK, MPI_BYTE, (rank + 54 * ranks - offsets[i]) % ranks, 2, MPI_COMM_WORLD, r + i);
        for (int i = 0; i < count; i++)
            MPI_Isend(out, BLOCK, MPI_BYTE, (rank + offsets[i]) % ranks, 2, MPI_COMM_WORLD, r + count + i);
        for (int i = 0; i < 2 * count; i++) await(r + i);
        probes(0, IDLE_POLLS);
    }
    for (int i = 0; i < count; i++) require(!memcmp(blocks + i * BLOCK, out, BLOCK), "wrong data");
    munmap(blocks, all);
}

static void count_pattern(const char *name, int (*pattern)(int *)) {
    int offsets[ranks + 26], count = pattern(offsets);
    double own[COUNTERS + 1], sum[COUNTERS + 1];
    MPI_Request reduction;
    exchange(offsets, count, WARM_UP);
    for (int i = 0; i < COUNTERS; i++) own[i] = i == LINES ? 0 : -counter(i);
    exchange(offsets, count, STEPS);
    for (int i = 0; i < COUNTERS; i++) own[i] += counter(i);
    meet();
    own[COUNTERS] = share_of("Pss_Anon:") + share_of("Pss_Shmem:");
    MPI_Ireduce(own, sum, COUNTERS + 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD, &reduction);
    await(&reduction);
    meet();
    if (rank != 0) return;
    printf("%s_memory_%d %.1f\n", name, ranks, sum[COUNTERS] / ranks);
    if (!sum[SENT] || !sum[LINES]) return;
    printf("%s_fast_%d %.2f\n", name, ranks, 100 - 100 * sum[THROUGH_INBOX] / sum[SENT]);
    printf("%s_stalls_%d %.2f\n", name, ranks, 100 * sum[STALLS] / sum[SENT]);
    printf("%s_atomics_%d %.2f\n", name, ranks, ATOMICS_IN_INBOX * sum[THROUGH_INBOX] / sum[SENT]);
    printf("%s_lines_%d %.1f\n", name, ranks, sum[LINES] / ranks);
}

int main(int argc, char **argv) {
    lengthen_naps();
    join(argc, argv, MPI_THREAD_SINGLE);
    find_counters();
    arrivals = open_board(), out = patterned(BLOCK);
    meet();
    count_pattern("stencil", stencil), count_pattern("dense", dense), count_pattern("again", stencil);
    if (rank == 0) unlink("board");
    MPI_T_pvar_session_free(&session), MPI_T_finalize();
    return MPI_Finalize();
}
