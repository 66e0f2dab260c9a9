/* Collectives, which bring their own tags, datatypes and traffic patterns. */
#include "conformance.h"

/* A block per rank, so lengths shrink as ranks grow. */
static size_t block_of(int step)
{
    return ladder(step) / (step > 4 ? ranks : 1);
}

static void check_block(const unsigned char *data, size_t length, uint64_t key, int from)
{
    CHECK(first_difference(data, length, key) == length, "%zu bytes of rank %d differ", length, from);
}

static void broadcast(void)
{
    for (int step = 0; step < LADDER_STEPS; step++) {
        int root = step % ranks;
        struct buffer data = rank == root ? filled_buffer(ladder(step), step, key_of(root, step))
                                          : blank_buffer(ladder(step), rank);
        MPI_Bcast(data.data, data.length, MPI_BYTE, root, WORLD);
        CONSUME(data, ladder(step), key_of(root, step));
    }
}

static void reduce(void)
{
    for (int step = 2; step < LADDER_STEPS; step++) {
        int count = (int)(ladder(step) / sizeof(long)), root = step % ranks;
        long *mine = allocate(ladder(step)), *all = allocate(ladder(step));
        long *most = allocate(ladder(step)), *prefix = allocate(ladder(step));
        for (int i = 0; i < count; i++)
            mine[i] = (rank + 1L) * i;
        MPI_Allreduce(mine, all, count, MPI_LONG, MPI_SUM, WORLD);
        MPI_Reduce(mine, most, count, MPI_LONG, MPI_MAX, root, WORLD);
        MPI_Scan(mine, prefix, count, MPI_LONG, MPI_SUM, WORLD);
        for (long i = 0; i < count; i++) {
            CHECK(all[i] == i * ranks * (ranks + 1) / 2, "MPI_Allreduce, element %ld", i);
            CHECK(rank != root || most[i] == i * ranks, "MPI_Reduce, element %ld", i);
            CHECK(prefix[i] == i * (rank + 1) * (rank + 2) / 2, "MPI_Scan, element %ld", i);
        }
        free(mine);
        free(all);
        free(most);
        free(prefix);
    }
}

static void gather_scatter(void)
{
    for (int step = 1; step < LADDER_STEPS; step++) {
        int block = (int)block_of(step), root = step % ranks;
        struct buffer mine = filled_buffer(block, step, key_of(rank, step));
        struct buffer back = blank_buffer(block, 1);
        unsigned char *at_root = allocate(block * ranks), *everywhere = allocate(block * ranks);
        MPI_Gather(mine.data, block, MPI_BYTE, at_root, block, MPI_BYTE, root, WORLD);
        MPI_Scatter(at_root, block, MPI_BYTE, back.data, block, MPI_BYTE, root, WORLD);
        MPI_Allgather(mine.data, block, MPI_BYTE, everywhere, block, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++)
            check_block(everywhere + from * block, block, key_of(from, step), from);
        CONSUME(back, block, key_of(rank, step));
        discard(mine);
        free(at_root);
        free(everywhere);
    }
}

static void all_to_all(void)
{
    for (int step = 1; step < LADDER_STEPS; step++) {
        int block = (int)block_of(step);
        unsigned char *out = allocate(block * ranks), *in = allocate(block * ranks);
        for (int to = 0; to < ranks; to++)
            fill(out + to * block, block, key_of(rank, to + step));
        MPI_Alltoall(out, block, MPI_BYTE, in, block, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++)
            check_block(in + from * block, block, key_of(from, rank + step), from);
        free(out);
        free(in);
    }
}

/* Several in flight at once, beside a wildcard receive that none of them may satisfy. */
static void nonblocking(void)
{
    struct receive wild = post_receive(8, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD);
    struct buffer data[LADDER_STEPS];
    MPI_Request requests[LADDER_STEPS + 2];
    int sum;
    MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &requests[LADDER_STEPS]);
    for (int step = 0; step < LADDER_STEPS; step++) {
        int root = step % ranks;
        data[step] = rank == root ? filled_buffer(ladder(step), 0, key_of(root, step))
                                  : blank_buffer(ladder(step), step);
        MPI_Ibcast(data[step].data, data[step].length, MPI_BYTE, root, WORLD, &requests[step]);
    }
    MPI_Ibarrier(WORLD, &requests[LADDER_STEPS + 1]);
    MPI_Waitall(COUNT(requests), requests, MPI_STATUSES_IGNORE);
    CHECK(sum == ranks * (ranks - 1) / 2, "MPI_Iallreduce gave %d", sum);
    for (int step = 0; step < LADDER_STEPS; step++)
        CONSUME(data[step], ladder(step), key_of(step % ranks, step));

    struct sends sends = begin_sends(1);
    post_send(&sends, 8, key_of(rank, 0), next, 4, WORLD);
    FINISH_RECEIVE(wild, prev, 4, 8, key_of(prev, 0));
    finish_sends(sends);
}

const struct test_case collective_cases[] = {
    {"collectives.broadcast", broadcast, ALWAYS},
    {"collectives.reduce", reduce, ALWAYS},
    {"collectives.gather_scatter", gather_scatter, ALWAYS},
    {"collectives.all_to_all", all_to_all, ALWAYS},
    {"collectives.nonblocking", nonblocking, ALWAYS},
    {0},
};
