/* fork and system() with transfers in flight. The data must arrive intact, though the child
 * overwrites its copy of the buffers, and no descriptor opened since MPI_Init may survive exec.
 * Prints how many descriptors from MPI_Init itself survive, for comparison with a stock job. */
#include "program.h"

#include <sys/wait.h>

enum { MESSAGES = 24 };

static int inherited_descriptors(void)
{
    int count = -1;
    FILE *child = popen("ls /proc/self/fd | wc -l", "re");
    CHECK(child && fscanf(child, "%d", &count) == 1 && pclose(child) == 0, "popen failed");
    return count;
}

static int words_of(int message)
{
    return 1 << message % 18;
}

static void fork_and_scribble(uint64_t **out, uint64_t **in)
{
    int status;
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        for (int i = 0; i < MESSAGES; i++) {
            check_words(out[i], words_of(i), rank * MESSAGES + i);
            memset(out[i], 0, 8 * words_of(i));
            memset(in[i], 0, 8 * words_of(i));
        }
        _exit(0);
    }
    CHECK(child > 0 && waitpid(child, &status, 0) == child && !status, "the child failed");
}

int main(void)
{
    start();
    int at_start = inherited_descriptors();
    for (int round = 0; round < 3; round++) {
        uint64_t *out[MESSAGES], *in[MESSAGES];
        MPI_Request requests[2 * MESSAGES];
        for (int i = 0; i < MESSAGES; i++) {
            out[i] = make_words(words_of(i), rank * MESSAGES + i);
            in[i] = make_words(words_of(i), -1);
            MPI_Irecv(in[i], words_of(i), MPI_UINT64_T, prev, i, WORLD, &requests[2 * i]);
            MPI_Isend(out[i], words_of(i), MPI_UINT64_T, next, i, WORLD, &requests[2 * i + 1]);
        }
        fork_and_scribble(out, in);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        CHECK(system("exit 0") == 0, "system() failed");
        MPI_Waitall(2 * MESSAGES, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < MESSAGES; i++) {
            check_words(in[i], words_of(i), prev * MESSAGES + i);
            free(out[i]);
            free(in[i]);
        }
    }
    int at_end = inherited_descriptors();
    CHECK(at_end == at_start, "%d descriptors survive exec, up from %d", at_end, at_start);
    if (rank == 0)
        printf("inherited %d\n", at_start);
    return finish();
}
