/* A partitioned send around a ring, started several times, with the parts ready in reverse. */
#include "program.h"

enum { PARTS = 8, WORDS = 5000 };

int main(void)
{
    start();
    uint64_t *out = make_words(PARTS * WORDS, 0), *in = make_words(PARTS * WORDS, 0);
    MPI_Request requests[2];
    MPI_Psend_init(out, PARTS, WORDS, MPI_UINT64_T, next, 1, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Precv_init(in, PARTS, WORDS, MPI_UINT64_T, prev, 1, WORLD, MPI_INFO_NULL, &requests[1]);
    for (int round = 1; round <= 4; round++) {
        MPI_Start(&requests[0]);
        MPI_Start(&requests[1]);
        for (int part = PARTS - 1; part >= 0; part--) {
            for (int i = part * WORDS; i < (part + 1) * WORDS; i++)
                out[i] = word_of(round * ranks + rank, i);
            MPI_Pready(part, requests[0]);
        }
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        check_words(in, PARTS * WORDS, round * ranks + prev);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    return finish();
}
