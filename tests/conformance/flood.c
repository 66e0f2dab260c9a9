/* One side stays out of MPI while the other sends or receives. */
#include "conformance.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

static size_t length_of(int number)
{
    return number % 97 == 96 ? ladder(5) : (size_t)(number * 37 % 600);
}

static void nap(void)
{
    usleep(50 * 1000);
}

static void receive_flood(int count)
{
    int *seen = allocate(ranks * sizeof *seen);
    nap();
    for (int left = count * (ranks - 1); left > 0; left--) {
        MPI_Status status;
        MPI_Probe(MPI_ANY_SOURCE, 0, WORLD, &status);
        int from = status.MPI_SOURCE, i = seen[from]++;
        struct receive in = post_receive(length_of(i), from, 0, WORLD);
        FINISH_RECEIVE(in, from, 0, length_of(i), key_of(from, i));
    }
    free(seen);
}

static void nonblocking(void)
{
    int count = scaled(10000);
    if (rank == 0) {
        receive_flood(count);
        return;
    }
    struct sends sends = begin_sends(count);
    for (int i = 0; i < count; i++)
        post_send(&sends, length_of(i), key_of(rank, i), 0, 0, WORLD);
    finish_sends(sends);
}

static void blocking(void)
{
    int count = scaled(5000);
    if (rank == 0) {
        receive_flood(count);
        return;
    }
    char *scratch = allocate(ladder(5));
    for (int i = 0; i < count; i++) {
        fill(scratch, length_of(i), key_of(rank, i));
        MPI_Send(scratch, (int)length_of(i), MPI_BYTE, 0, 0, WORLD);
    }
    free(scratch);
}

/* Every queue is full in both directions, and the last message is wanted first. */
static void mutual(void)
{
    int count = scaled(4000);
    struct sends sends = begin_sends(count + 1);
    for (int i = 0; i < count; i++)
        post_send(&sends, length_of(i), key_of(rank, i), next, 0, WORLD);
    post_send(&sends, ladder(6), key_of(rank, count), next, 1, WORLD);
    nap();
    FINISH_RECEIVE(post_receive(ladder(6), prev, 1, WORLD), prev, 1, ladder(6), key_of(prev, count));
    for (int i = 0; i < count; i++) {
        struct receive in = post_receive(length_of(i), prev, 0, WORLD);
        FINISH_RECEIVE(in, prev, 0, length_of(i), key_of(prev, i));
    }
    finish_sends(sends);
}

enum { BURST = 100, BURST_LENGTH = 8, PATIENCE_MS = 60 * 1000 };

/* The sender makes no MPI call between its last MPI_Isend and the appearance of a file, which the
 * receiver makes once it has every message. So the ranks need a common /tmp. */
static void send_burst(int to)
{
    char path[64] = "/tmp/conformance-burst-XXXXXX";
    CHECK(mkdtemp(path), "cannot make %s", path);
    size_t directory = strlen(path);
    strcat(path, "/received");
    MPI_Sendrecv(path, sizeof path, MPI_CHAR, to, 0, NULL, 0, MPI_BYTE, to, 0, WORLD,
                 MPI_STATUS_IGNORE);

    struct sends sends = begin_sends(BURST);
    for (int i = 0; i < BURST; i++)
        post_send(&sends, BURST_LENGTH, key_of(rank, i), to, 1, WORLD);
    int waited = 0;
    while (unlink(path) != 0 && ++waited < PATIENCE_MS)
        usleep(1000);
    path[directory] = 0;
    rmdir(path);
    CHECK(waited < PATIENCE_MS, "a burst did not reach rank %d while its sender computed", to);
    finish_sends(sends);
}

static void receive_burst(int from)
{
    char path[64];
    MPI_Recv(path, sizeof path, MPI_CHAR, from, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Send(NULL, 0, MPI_BYTE, from, 0, WORLD);
    for (int i = 0; i < BURST; i++) {
        struct receive in = post_receive(BURST_LENGTH, from, 1, WORLD);
        FINISH_RECEIVE(in, from, 1, BURST_LENGTH, key_of(from, i));
    }
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    CHECK(file >= 0, "cannot make %s", path);
    close(file);
}

/* To the nearest rank and to the farthest, which may be on another host. */
static void burst(void)
{
    for (int to = 1; to < ranks; to++) {
        if (to != 1 && to != ranks - 1)
            continue;
        if (rank == 0)
            send_burst(to);
        else if (rank == to)
            receive_burst(0);
    }
}

const struct test_case flood_cases[] = {
    {"flood.nonblocking", nonblocking, ALWAYS},
    {"flood.blocking", blocking, ALWAYS},
    {"flood.mutual", mutual, ALWAYS},
    {"burst.sender_computes", burst, ALWAYS},
    {0},
};
