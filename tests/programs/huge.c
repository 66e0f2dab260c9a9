/* huge contiguous|strided BYTES...: rank 0 sends the last rank one message of each length, a
 * multiple of 8. A strided one has a gap of a word after every 4095, at both ends. */
#include "program.h"

#include <sys/mman.h>

enum { BLOCK = 4095, HUGE_PAGE = 2 << 20 };

static MPI_Datatype type_of(size_t words, int gap)
{
    MPI_Datatype blocks, whole;
    size_t count = words / BLOCK;
    MPI_Type_vector((int)count, BLOCK, BLOCK + gap, MPI_UINT64_T, &blocks);
    MPI_Type_create_struct(2, (int[]){1, (int)(words % BLOCK)},
                           (MPI_Aint[]){0, (MPI_Aint)(8 * count * (BLOCK + gap))},
                           (MPI_Datatype[]){blocks, MPI_UINT64_T}, &whole);
    MPI_Type_commit(&whole);
    MPI_Type_free(&blocks);
    return whole;
}

static void transfer(size_t words, int gap)
{
    size_t span = words + words / BLOCK * gap;
    MPI_Datatype type = type_of(words, gap);
    /* Faulting gigabytes in by small pages would take most of the time. */
    size_t bytes = (8 * span / HUGE_PAGE + 1) * HUGE_PAGE;
    uint64_t *data = aligned_alloc(HUGE_PAGE, bytes);
    CHECK(data, "cannot allocate %zu bytes", bytes);
    madvise(data, bytes, MADV_HUGEPAGE);
    for (size_t i = 0; i <= span; i++)
        data[i] = word_of(rank == 0, i);
    if (rank == 0) {
        MPI_Send(data, 1, type, ranks - 1, 0, WORLD);
    } else {
        MPI_Status status;
        MPI_Count received;
        MPI_Recv(data, 1, type, 0, 0, WORLD, &status);
        MPI_Get_elements_x(&status, type, &received);
        CHECK((size_t)received == words, "received %lld words of %zu", received, words);
        for (size_t i = 0; i <= span; i++) {
            bool sent = i < span && !(gap && i % (BLOCK + 1) == BLOCK);
            CHECK(data[i] == word_of(sent, i), "word %zu of %zu is wrong", i, span);
        }
    }
    free(data);
    MPI_Type_free(&type);
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc > 2 && ranks > 1, "needs a layout, a length and two ranks");
    for (int i = 2; i < argc && (rank == 0 || rank == ranks - 1); i++)
        transfer(strtoull(argv[i], NULL, 0) / 8, !strcmp(argv[1], "strided"));
    return finish();
}
