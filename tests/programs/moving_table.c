/* moving_table WORDS: rank 1 attaches and detaches a block of a dynamic window while rank 0 is in
 * the middle of a put to another block. osc/rdma keeps the blocks sorted, and reads a block's
 * remote key anew for each word, from where it first found it. */
#include "program.h"

enum { GAP = 1 << 16, MOVES = 2 };

static MPI_Win win;
static char *lower;
static int moves;

static void move_table(void)
{
    if (moves++ % 2)
        MPI_Win_detach(win, lower);
    else
        MPI_Win_attach(win, lower, 8);
}

static void make_progress(void)
{
    int found;
    MPI_Iprobe(0, 0, WORLD, &found, MPI_STATUS_IGNORE);
}

static void wait_for_word(volatile uint64_t *word, uint64_t value)
{
    while (*word != value)
        make_progress();
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 2, "needs a number");
    int words = atoi(argv[1]);
    size_t size = 2 * words * sizeof(uint64_t);
    lower = calloc(1, size + 3 * GAP);
    uint64_t *block = (uint64_t *)(lower + GAP), *in = make_words(words, 0);
    char *higher = lower + size + 2 * GAP;
    MPI_Datatype spread;
    MPI_Type_vector(words, 1, 2, MPI_UINT64_T, &spread);
    MPI_Type_commit(&spread);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_attach(win, block, size);
    MPI_Win_attach(win, higher, 8);
    MPI_Aint address;
    MPI_Get_address(block, &address);
    MPI_Bcast(&address, 1, MPI_AINT, 1, WORLD);
    MPI_Win_lock_all(0, win);

    /* Rounds go on until enough moves are seen to have come before the last word of their put. */
    for (int round = 1, in_time = 0; in_time < MOVES; round++) {
        uint64_t *out = make_words(words, round);
        if (rank == 0) {
            MPI_Put(out, words, MPI_UINT64_T, 1, address, 1, spread, win);
            MPI_Win_flush(1, win);
        } else if (rank == 1) {
            wait_for_word(block, out[0]);
            move_table();
            in_time += ((volatile uint64_t *)block)[words] != out[words / 2];
        }
        MPI_Bcast(&in_time, 1, MPI_INT, 1, WORLD);
        if (rank == 0) {
            MPI_Get(in, words, MPI_UINT64_T, 1, address, 1, spread, win);
            MPI_Win_flush(1, win);
            check_words(in, words, round);
        }
        MPI_Barrier(WORLD);
        for (int i = 0; rank == 1 && i < words; i++)
            CHECK(block[2 * i] == out[i] && !block[2 * i + 1], "pair %d is wrong", i);
        MPI_Barrier(WORLD);
        free(out);
    }
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    MPI_Type_free(&spread);
    return finish();
}
