/* everyone [WORDS]...: every rank trades verified messages of these lengths with every other.
 * With no length there is no traffic at all. */
#include "program.h"

int main(int argc, char **argv)
{
    start();
    for (int i = 1; i < argc; i++) {
        int count = atoi(argv[i]);
        uint64_t *out = make_words((size_t)count * ranks, rank + 1);
        uint64_t *in = make_words((size_t)count * ranks, 0);
        MPI_Request *requests = calloc(2 * ranks, sizeof *requests);
        for (int peer = 0; peer < ranks; peer++) {
            size_t at = (size_t)peer * count;
            MPI_Irecv(in + at, count, MPI_UINT64_T, peer, i, WORLD, &requests[2 * peer]);
            MPI_Isend(out + at, count, MPI_UINT64_T, peer, i, WORLD, &requests[2 * peer + 1]);
        }
        MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
        for (int peer = 0; peer < ranks; peer++)
            for (size_t j = 0; j < (size_t)count; j++)
                CHECK(in[peer * (size_t)count + j] == word_of(peer + 1, rank * (size_t)count + j),
                      "word %zu of %d from rank %d is wrong", j, count, peer);
        free(requests);
        free(out);
        free(in);
    }
    return finish();
}
