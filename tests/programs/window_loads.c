/* Rank 0 works on rank 1's window in the way that the argument names. */
#include "program.h"

static MPI_Win win;

static MPI_Datatype every_other(int count)
{
    MPI_Datatype type;
    MPI_Type_vector(count, 1, 2, MPI_UINT64_T, &type);
    MPI_Type_commit(&type);
    return type;
}

static void many(void)
{
    enum { TIMES = 50000 };
    static double sum, one = 1;
    MPI_Win_create(&sum, sizeof sum, sizeof sum, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    for (int i = 0; i < TIMES && rank == 0; i++)
        MPI_Accumulate(&one, 1, MPI_DOUBLE, 1, 0, 1, MPI_DOUBLE, MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK(sum == rank * TIMES, "the sum is %.0f", sum);
}

static void strided(void)
{
    enum { WORDS = 4 << 20 };
    uint64_t *memory = make_words(2 * WORDS, 1), *data = make_words(WORDS, 2);
    MPI_Datatype type = every_other(WORDS);
    MPI_Win_create(memory, 16L * WORDS, 8, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    long before = resident_kib();
    if (rank == 0)
        MPI_Put(data, WORDS, MPI_UINT64_T, 1, 0, 1, type, win);
    else
        usleep(100000);
    MPI_Win_fence(0, win);
    long more = number_in("/proc/self/status", "VmHWM: %ld") - before;
    CHECK(more < 12 << 10, "a put of 32 MiB took %ld KiB", more);
    for (int i = 0; i < 2 * WORDS && rank == 1; i++)
        CHECK(memory[i] == (i % 2 ? word_of(1, i) : data[i / 2]), "word %d is wrong", i);
}

/* The owner attaches and detaches blocks on both sides of one that is in use. */
static void attach(void)
{
    enum { WORDS = 8192, ROUNDS = 40 };
    static uint64_t memory[3][2 * WORDS], ones[WORDS];
    MPI_Datatype type = every_other(WORDS);
    MPI_Aint there;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_attach(win, memory[1], sizeof memory[1]);
    MPI_Get_address(memory[1], &there);
    MPI_Bcast(&there, 1, MPI_AINT, 1, WORLD);
    for (int i = 0; i < WORDS; i++)
        ones[i] = 1;
    MPI_Win_lock_all(0, win);
    for (int i = 0; i < ROUNDS && rank == 0; i++)
        MPI_Accumulate(ones, WORDS, MPI_UINT64_T, 1, there, 1, type, MPI_SUM, win), MPI_Win_flush(1, win);
    for (int i = 0; rank == 1 && ((volatile uint64_t *)memory[1])[2 * WORDS - 2] < ROUNDS; i++) {
        void *block = &memory[i % 2 * 2][i % 64];
        i / 64 % 2 ? MPI_Win_detach(win, block) : MPI_Win_attach(win, block, 8);
        MPI_Win_sync(win);
    }
    MPI_Win_unlock_all(win);
    for (int i = 0; i < 2 * WORDS && rank == 1; i++)
        CHECK(memory[1][i] == (i % 2 ? 0 : ROUNDS), "word %d is wrong", i);
}

static void nap(void)
{
    usleep(1000);
}

/* On one host, locks, puts and gets need nothing of their target. */
static void absent(void)
{
    enum { WORDS = 1 << 17 };
    uint64_t *memory = make_words(WORDS, 1), *data = make_words(WORDS, 2), *back = make_words(WORDS, 3);
    MPI_Win_create(memory, 8 * WORDS, 8, MPI_INFO_NULL, WORLD, &win);
    meet_by_files(0, 2, nap);
    for (int count = 1; count <= WORDS && rank == 0; count *= 2) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        MPI_Put(data, count, MPI_UINT64_T, 1, 0, count, MPI_UINT64_T, win);
        MPI_Win_flush(1, win);
        MPI_Get(back, count, MPI_UINT64_T, 1, 0, count, MPI_UINT64_T, win);
        MPI_Win_unlock(1, win);
        check_words(back, count, 2);
    }
    meet_by_files(1, 2, nap);
    check_words(memory, WORDS, rank + 1);
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 2 && ranks == 2, "usage: many, strided, attach or absent, on two ranks");
    (!strcmp(argv[1], "many") ? many : !strcmp(argv[1], "strided") ? strided : !strcmp(argv[1], "attach") ? attach : absent)();
    MPI_Win_free(&win);
    return finish();
}
