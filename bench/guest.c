/* Two-rank figures that are light enough for an emulated guest, one "name value" line each.
 *
 *   guest time    lat_8, half a round trip in microseconds, and mbytes_1048576, MB a second
 *   guest count   ROUND_TRIPS round trips of 8 bytes, in which no receive has to wait, so that
 *                 the instructions under `counted` do not depend on timing */
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, IN_FLIGHT = 4, ROUNDS = 5, ROUND_TRIPS = 1000 };
static int rank;
static char *out, *in;

static void move(int sender)
{
    if (rank == sender)
        MPI_Send(out, 8, MPI_BYTE, 1 - rank, 1, MPI_COMM_WORLD);
    else
        MPI_Recv(in, 8, MPI_BYTE, 1 - rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void round_trips(void)
{
    for (int i = 0; i < 2 * ROUND_TRIPS; i++)
        move(i % 2);
}

static void stream(void)
{
    MPI_Request requests[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++) {
        if (rank == 0)
            MPI_Isend(out, MIB, MPI_BYTE, 1, 2, MPI_COMM_WORLD, requests + i);
        else
            MPI_Irecv(in + i * MIB, MIB, MPI_BYTE, 0, 2, MPI_COMM_WORLD, requests + i);
    }
    MPI_Waitall(IN_FLIGHT, requests, MPI_STATUSES_IGNORE);
    move(1);
}

/* The mean, not the best, so that every stall after a lost packet counts. */
static double seconds(void (*work)(void))
{
    work();
    double start = MPI_Wtime();
    for (int i = 0; i < ROUNDS; i++)
        work();
    return (MPI_Wtime() - start) / ROUNDS;
}

static void measure(void)
{
    double latency = seconds(round_trips) / (2 * ROUND_TRIPS), streaming = seconds(stream);
    for (int i = 0; rank == 1 && i < IN_FLIGHT; i++) {
        if (memcmp(in + i * MIB, out, MIB)) {
            fputs("wrong data\n", stderr);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    if (rank == 0)
        printf("lat_8 %.1f\nmbytes_%d %.1f\n", latency * 1e6, MIB, IN_FLIGHT * MIB / streaming / 1e6);
}

__attribute__((noipa)) void counted(int sender)
{
    move(sender);
}

/* The ranks must share a host: they take turns through a counter in shared memory. */
static void count(void)
{
    atomic_int *sent;
    MPI_Aint size;
    MPI_Win window;
    int unit;
    MPI_Win_allocate_shared(sizeof *sent, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &sent, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &sent);
    *sent = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = -100; i < 2 * ROUND_TRIPS; i++) {
        int sender = i & 1;
        while (rank != sender && *sent <= i + 100)
            ;
        (i < 0 ? move : counted)(sender);
        if (rank == sender)
            ++*sent;
    }
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    out = malloc(MIB);
    in = calloc(IN_FLIGHT, MIB);
    for (int i = 0; i < MIB; i++)
        out[i] = (char)(1 + i % 251);
    if (argc > 1 && !strcmp(argv[1], "count"))
        count();
    else
        measure();
    MPI_Finalize();
    return 0;
}
