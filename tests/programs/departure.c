/* departure HOW [NEED]: a process leaves without MPI_Finalize, and the others go on trading until a
 * file named `stop` appears. HOW is `exits` or `dies`, for rank 2 of three, or `client`, for a job
 * that dies after it has disconnected from a `server`. With NEED, rank 0 then goes on to `send` to
 * rank 2, or to `receive` from it. */
#include "program.h"

#include <signal.h>

enum { WORDS = 1 << 18 };

static void nap(void)
{
    usleep(1000);
}

static void make_progress(void)
{
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, 1, WORLD, &found, MPI_STATUS_IGNORE);
}

static void go_on(MPI_Comm comm)
{
    int me, size;
    MPI_Comm_rank(comm, &me);
    MPI_Comm_size(comm, &size);
    for (int stop = 0; !stop;) {
        for (int i = 0; i < 1000; i++)
            make_progress();
        trade(comm, size - 1 - me, size - 1 - me, 1000);
        stop = !access("stop", F_OK);
        MPI_Bcast(&stop, 1, MPI_INT, 0, comm);
        nap();
    }
}

static MPI_Comm meet(bool serves)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm other;
    FILE *file;
    if (serves) {
        MPI_Open_port(MPI_INFO_NULL, port);
        file = fopen("port.new", "we");
        CHECK(file && fputs(port, file) >= 0 && !fclose(file) && !rename("port.new", "port"),
              "cannot write the port");
        MPI_Comm_accept(port, MPI_INFO_NULL, 0, WORLD, &other);
    } else {
        while (!(file = fopen("port", "re")))
            nap();
        CHECK(fgets(port, sizeof port, file) && !fclose(file), "cannot read the port");
        MPI_Comm_connect(port, MPI_INFO_NULL, 0, WORLD, &other);
    }
    return other;
}

static int as_two_jobs(bool serves)
{
    MPI_Comm other = meet(serves);
    trade(other, 0, 0, WORDS);
    MPI_Comm_disconnect(&other);
    if (!serves) {
        while (access("disconnected", F_OK))
            nap();
        raise(SIGKILL);
    }
    close(creat("disconnected", 0600));
    go_on(WORLD);
    return finish();
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc >= 2, "needs a way to leave");
    if (!strcmp(argv[1], "server") || !strcmp(argv[1], "client"))
        return as_two_jobs(!strcmp(argv[1], "server"));

    MPI_Comm survivors;
    MPI_Comm_split(WORLD, rank == 2, 0, &survivors);
    if (rank != 1)
        trade(WORLD, 2 - rank, 2 - rank, WORDS);
    meet_by_files(0, 3, make_progress);
    if (rank == 2)
        return strcmp(argv[1], "dies") ? 0 : raise(SIGKILL);

    go_on(survivors);
    uint64_t *words = make_words(WORDS, 0);
    while (argc > 2 && rank == 0 && !strcmp(argv[2], "send"))
        MPI_Send(words, WORDS, MPI_UINT64_T, 2, 0, WORLD);
    if (argc > 2 && rank == 0)
        MPI_Recv(words, WORDS, MPI_UINT64_T, 2, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(survivors);
    meet_by_files(1, 2, make_progress);
    if (rank == 0)
        puts("passed");
    return 0;
}
