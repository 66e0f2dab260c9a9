/* Trades messages around the ring until a file named `stop` appears. Once the ranks are running,
 * each leaves its process id in a file `pid.RANK`, and then rank 0 makes the file `running`. */
#include "program.h"

static void write_number(const char *path, long number)
{
    FILE *file = fopen(path, "we");
    CHECK(file && fprintf(file, "%ld\n", number) > 0 && !fclose(file), "cannot write %s", path);
}

int main(void)
{
    char path[32];
    start();
    snprintf(path, sizeof path, "pid.%d", rank);
    write_number(path, getpid());
    for (int round = 0, stop = 0; !stop; round++) {
        trade(WORLD, next, prev, round % 2 ? 1 : 1 << 17);
        stop = rank == 0 && !access("stop", F_OK);
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LOR, WORLD);
        if (round == 0 && rank == 0)
            write_number("running", ranks);
    }
    return finish();
}
