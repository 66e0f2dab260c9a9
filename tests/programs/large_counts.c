/* MPI 4's calls with large counts: the forms that take arrays of MPI_Count, with small numbers, and then
 * a message, a broadcast and, with an argument, a put of more than 2^31 items. It needs two ranks and 5 GiB. */
#include "program.h"

static void wide_arrays(void)
{
    MPI_Count counts[2] = {3, 5}, own[2] = {counts[rank], counts[rank]};
    MPI_Aint starts[2] = {5, 0};
    int out[10], in[10];
    for (int round = 0; round < 40; round++) {
        for (int i = 0; i < 10; i++)
            out[i] = 100 * rank + round + i;
        MPI_Allgatherv_c(out, counts[rank], MPI_INT, in, counts, starts, MPI_INT, WORLD);
        CHECK(in[4] == 104 + round && in[7] == 2 + round, "a wrong allgather");
        MPI_Alltoallv_c(out, counts, starts, MPI_INT, in, own, starts, MPI_INT, WORLD);
        CHECK(in[0] == 100 + round + starts[rank] && in[5] == round + starts[rank], "a wrong alltoall");
        MPI_Reduce_scatter_c(out, in, counts, MPI_INT, MPI_SUM, WORLD);
        CHECK(in[2] == 100 + 2 * (round + 3 * rank + 2), "a wrong reduce_scatter");
        MPI_Barrier(WORLD);
    }
}

int main(int argc, char **argv)
{
    (void)argv;
    start();
    wide_arrays();
    size_t words = (1 << 28) + 3;
    MPI_Count bytes = 8 * words;
    uint64_t *data = make_words(words, rank + 1);
    if (rank == 0)
        MPI_Send_c(data, bytes, MPI_BYTE, 1, 0, WORLD);
    else
        MPI_Recv_c(data, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    check_words(data, words, 1);

    memset(data, 0, rank == 0 ? bytes : 0);
    MPI_Bcast_c(data, bytes, MPI_BYTE, 1, WORLD);
    check_words(data, words, 1);

    if (argc == 1)
        return finish();
    MPI_Win window;
    memset(data, 0, rank == 1 ? bytes : 0);
    MPI_Win_create_c(data, bytes, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    if (rank == 0)
        MPI_Put_c(data, bytes, MPI_BYTE, 1, 0, bytes, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    check_words(data, words, 1);
    MPI_Win_free(&window);
    return finish();
}
