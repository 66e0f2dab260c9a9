/* Flow control of the MTL, on four ranks. Rank 0 holds back while rank 1 floods it without waiting
 * and rank 2 floods it with blocking sends. Rank 3 has to get through all the while. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

enum { LENGTH = 32 << 10, COUNT = 4000, FLOOD = 0, LAST, CHAT };
/* The unexpected payload that the job's parameters let rank 0 hold. */
enum { BUDGET = 8 << 20 };
/* Rings, envelopes and whatever else MPI allocates meanwhile. */
enum { SLACK = 12 << 20 };

static int data[LENGTH / sizeof(int) + COUNT], got[LENGTH / sizeof(int)];

static void require(int holds, const char *what, long value)
{
    if (holds)
        return;
    fprintf(stderr, "flow: %s: %ld\n", what, value);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static long peak_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

static void chat(int peer)
{
    for (int i = 0, echo; i < 200; i++) {
        MPI_Sendrecv(&i, 1, MPI_INT, peer, CHAT, &echo, 1, MPI_INT, peer, CHAT, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        require(echo == i, "a bystander's message is wrong", i);
    }
}

static void hold_back(void)
{
    long before = peak_bytes();
    MPI_Recv(got, LENGTH, MPI_BYTE, 1, LAST, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    require(!memcmp(got, data, LENGTH), "the message behind the flood is wrong", 0);
    chat(3);
    int finished = 0;
    for (double end = MPI_Wtime() + 0.5; !finished && MPI_Wtime() < end;)
        MPI_Iprobe(2, LAST, MPI_COMM_WORLD, &finished, MPI_STATUS_IGNORE);
    require(!finished, "the blocking sender was not slowed", 0);
    require(peak_bytes() - before < BUDGET + SLACK, "memory grew by", peak_bytes() - before);

    for (int source = 1; source <= 2; source++)
        for (int i = 0; i < COUNT; i++) {
            MPI_Recv(got, LENGTH, MPI_BYTE, source, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            require(!memcmp(got, data + i, LENGTH), "wrong or out of order: message", i);
        }
    MPI_Recv(NULL, 0, MPI_BYTE, 2, LAST, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    puts("passed");
}

int main(int argc, char **argv)
{
    static MPI_Request requests[COUNT + 1];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t i = 0; i < sizeof data / sizeof *data; i++)
        data[i] = (int)i;
    if (rank == 0) {
        hold_back();
    } else if (rank == 1) {
        for (int i = 0; i < COUNT; i++)
            MPI_Isend(data + i, LENGTH, MPI_BYTE, 0, FLOOD, MPI_COMM_WORLD, requests + i);
        MPI_Isend(data, LENGTH, MPI_BYTE, 0, LAST, MPI_COMM_WORLD, requests + COUNT);
        MPI_Waitall(COUNT + 1, requests, MPI_STATUSES_IGNORE);
    } else if (rank == 2) {
        for (int i = 0; i < COUNT; i++)
            MPI_Send(data + i, LENGTH, MPI_BYTE, 0, FLOOD, MPI_COMM_WORLD);
        MPI_Send(NULL, 0, MPI_BYTE, 0, LAST, MPI_COMM_WORLD);
    } else {
        chat(0);
    }
    MPI_Finalize();
}
