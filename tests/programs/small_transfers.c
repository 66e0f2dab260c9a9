/* small_transfers COUNT MIB: rank 0 puts, gets and adds to COUNT separate words of the last rank,
 * each kind in one epoch. No rank's memory may grow by more than MIB. */
#include "program.h"

static long peak_kib(void)
{
    return number_in("/proc/self/status", "VmHWM: %ld");
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 3, "needs two numbers");
    int count = atoi(argv[1]), last = ranks - 1, added = count / 100;
    uint64_t *window = make_words(2 * count, 1), *out = make_words(count, 2);
    uint64_t *in = make_words(count, 3), one = 1;
    MPI_Datatype spread;
    MPI_Type_vector(count, 1, 2, MPI_UINT64_T, &spread);
    MPI_Type_commit(&spread);
    MPI_Win win;
    MPI_Win_create(window, 2L * count * sizeof one, sizeof one, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_fence(0, win);
    long before = resident_kib();

    if (rank == 0)
        MPI_Put(out, count, MPI_UINT64_T, last, 0, 1, spread, win);
    MPI_Win_fence(0, win);
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Put(&out[i], 1, MPI_UINT64_T, last, 2L * i + 1, 1, MPI_UINT64_T, win);
    MPI_Win_fence(0, win);
    if (rank == 0)
        MPI_Get(in, count, MPI_UINT64_T, last, 1, 1, spread, win);
    MPI_Win_fence(0, win);
    for (int i = 0; rank == 0 && i < added; i++)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, last, 2L * i, 1, MPI_UINT64_T, MPI_SUM, win);
    MPI_Win_fence(0, win);

    long grown = (peak_kib() - before) >> 10;
    CHECK(grown <= atol(argv[2]), "the transfers took %ld MiB", grown);
    if (rank == 0)
        check_words(in, count, 2);
    for (int i = 0; rank == last && i < count; i++)
        CHECK(window[2 * i] == out[i] + (i < added) && window[2 * i + 1] == out[i],
              "pair %d is wrong", i);
    MPI_Win_free(&win);
    MPI_Type_free(&spread);
    return finish();
}
