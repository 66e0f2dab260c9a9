/* unsafe_sends COUNT WORDS: rank 1 sends so many short messages, and rank 0 receives them only
 * after a barrier. The standard calls that unsafe, but pml/ob1 buffers them. */
#include "program.h"

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 3, "needs two numbers");
    int count = atoi(argv[1]), each = atoi(argv[2]);
    uint64_t *words = make_words(count * each, rank);
    for (int i = 0; rank == 1 && i < count; i++)
        MPI_Send(words + i * each, each, MPI_UINT64_T, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Recv(words + i * each, each, MPI_UINT64_T, 1, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank == 0)
        check_words(words, count * each, 1);
    return finish();
}
