/* Two ranks, of which rank 1 falls silent or misses a packet. Prints "done" if all arrived.
 *
 *   computes SECONDS   rank 1 stays out of MPI while rank 0 sends to it
 *   receiver-dies      rank 1 is killed while a long message is on its way to it
 *   sender-dies        rank 1 is killed while it is sending one
 *   idler-dies         rank 1 is killed with nothing on its way, while rank 0 waits for a message
 *   stranger-dies      rank 1 is killed before any packet has passed, while rank 0 waits likewise
 *   waits SECONDS      rank 1 stays out of MPI, before its first packet and after it, while rank 0
 *                      waits for its messages; nothing else on the host may use TCP
 *   leaves SECONDS     rank 1 finalizes at once, while rank 0 stays in MPI
 *   amid COMMAND       rank 0 runs this shell command while no packet is on its way
 *   first COMMAND      rank 0 runs this shell command before any packet has passed
 *   last CUT MEND      rank 0 sends its last message between these two shell commands */
#include "program.h"

#include <signal.h>

enum { MESSAGES = 300, LONG = 16 << 20 };

static void stay_in_mpi(double seconds)
{
    int found;
    for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end;)
        MPI_Iprobe(1 - rank, 0, WORLD, &found, MPI_STATUS_IGNORE);
}

static void transfer(int count)
{
    for (int i = 0; i < count; i++) {
        int value = rank == 0 ? i : -1;
        if (rank == 0)
            MPI_Send(&value, 1, MPI_INT, 1, 0, WORLD);
        else
            MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(value == i, "wrong data");
    }
}

/* Rank 1 dies once the receiver has seen the first byte of the message. */
static void die_in_transfer(int sender)
{
    char *data = calloc(LONG, 1);
    MPI_Request request;
    int over = 0, begun = 0;
    if (rank == sender) {
        memset(data, 1, LONG);
        MPI_Isend(data, LONG, MPI_CHAR, 1 - rank, 1, WORLD, &request);
    } else {
        MPI_Irecv(data, LONG, MPI_CHAR, 1 - rank, 1, WORLD, &request);
    }
    while (!over && !begun) {
        MPI_Test(&request, &over, MPI_STATUS_IGNORE);
        if (rank == sender)
            MPI_Iprobe(1 - rank, 2, WORLD, &begun, MPI_STATUS_IGNORE);
        else
            begun = *(volatile char *)data;
    }
    if (rank == 1)
        raise(SIGKILL);
    if (rank != sender)
        MPI_Send(NULL, 0, MPI_CHAR, sender, 2, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(0, "the transfer ended before the rank died");
}

/* Rank 1 stays in MPI for long enough to acknowledge everything. */
static void die_when_idle(void)
{
    if (rank == 0)
        MPI_Recv(NULL, 0, MPI_CHAR, 1, 0, WORLD, MPI_STATUS_IGNORE);
    stay_in_mpi(1);
    raise(SIGKILL);
}

/* The TCP connections that this host has begun. */
static long connections(void)
{
    return number_in("/proc/net/snmp", "Tcp: %*d %*d %*d %*d %ld");
}

static void keep_waiting(int seconds)
{
    long before = connections();
    double start = MPI_Wtime();
    for (int i = 0; i < 2; i++) {
        if (rank == 0) {
            MPI_Recv(NULL, 0, MPI_CHAR, 1, 0, WORLD, MPI_STATUS_IGNORE);
        } else {
            sleep(seconds);
            MPI_Send(NULL, 0, MPI_CHAR, 0, 0, WORLD);
        }
    }
    long probes = connections() - before;
    CHECK(probes > 0, "nobody probed");
    CHECK(probes < MPI_Wtime() - start + 2, "there was more than a probe a second");
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc > 1, "bad arguments");
    if (strcmp(argv[1], "stranger-dies") && strcmp(argv[1], "waits") && strcmp(argv[1], "leaves")
        && strcmp(argv[1], "first"))
        MPI_Barrier(WORLD);
    if (argc == 3 && !strcmp(argv[1], "computes")) {
        if (rank == 1)
            sleep(atoi(argv[2]));
        transfer(MESSAGES);
    } else if (argc == 4 && !strcmp(argv[1], "last")) {
        CHECK(rank == 1 || !system(argv[2]), "cannot cut the link");
        transfer(1);
        CHECK(rank == 1 || !system(argv[3]), "cannot mend the link");
    } else if (argc == 3 && !strcmp(argv[1], "first")) {
        CHECK(rank == 1 || !system(argv[2]), "the command failed");
        transfer(MESSAGES);
    } else if (argc == 3 && !strcmp(argv[1], "waits")) {
        keep_waiting(atoi(argv[2]));
    } else if (argc == 3 && !strcmp(argv[1], "amid")) {
        stay_in_mpi(2);
        CHECK(rank == 1 || !system(argv[2]), "the command failed");
        stay_in_mpi(1);
        transfer(MESSAGES);
    } else if (argc == 3 && !strcmp(argv[1], "leaves")) {
        stay_in_mpi(rank == 0 ? atoi(argv[2]) : 0);
    } else if (!strcmp(argv[1], "idler-dies") || !strcmp(argv[1], "stranger-dies")) {
        die_when_idle();
    } else {
        CHECK(argc == 2 && strstr(argv[1], "-dies"), "bad arguments");
        die_in_transfer(!strcmp(argv[1], "sender-dies"));
    }
    MPI_Finalize();
    if (rank == 1)
        puts("done");
    return 0;
}
