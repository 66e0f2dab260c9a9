/* Every length near a power of two, from unaligned buffers into unaligned buffers. */
#include "conformance.h"

#include <sys/mman.h>

enum { MOST_LENGTHS = 4096 };

/* A threshold is a power of two less some headers, so the sweep starts 96 bytes below each. */
static int list_lengths(size_t *lengths)
{
    static const int samples[] = {-80, -56, -32, -1, 0, 1};
    int count = 0;
    lengths[count++] = 0;
    for (long power = 1; (size_t)power == capped(power); power *= 2) {
        if ((size_t)power > 64 * KIB) {
            for (int i = 0; i < COUNT(samples); i++)
                lengths[count++] = power + samples[i];
            continue;
        }
        for (long length = power - 96; length <= power + 8; length++)
            if (length > (long)lengths[count - 1])
                lengths[count++] = length;
    }
    return count;
}

/* The ranks divide the list among them, and --scale thins out its longer lengths. */
static int share_of(int sender, size_t *share)
{
    size_t all[MOST_LENGTHS];
    int count = list_lengths(all), taken = 0;
    for (int i = 0; i < count; i++) {
        int stride = ranks > 2 ? ranks / 2 : 1;
        if (all[i] <= 64 * KIB + 8)
            stride *= (int)((all[i] > 2 * KIB ? 1 : 0.25) / scale + 0.75);
        if ((i + sender + seed) % stride == 0)
            share[taken++] = all[i];
    }
    return taken;
}

/* Batches are cut by length class, so that both ends agree and memory stays small. */
static int batch_end(const size_t *lengths, int count, int from, size_t below)
{
    while (from < count && lengths[from] < below)
        from++;
    return from;
}

static void exchange(const size_t *out, int sends, const size_t *in, int receives, bool expected)
{
    struct buffer *sent = allocate(sends * sizeof *sent), *got = allocate(receives * sizeof *got);
    MPI_Request *requests = allocate((sends + receives) * sizeof *requests);
    MPI_Status *statuses = allocate((sends + receives) * sizeof *statuses);

    for (int i = 0; i < receives; i++)
        got[i] = blank_buffer(in[i] + i % 2 * 24, in[i] * 7 + i);
    for (int i = 0; expected && i < receives; i++)
        MPI_Irecv(got[i].data, got[i].length, MPI_BYTE, prev, 1, WORLD, &requests[i]);
    if (expected)
        signal_ring(prev, next);
    for (int i = 0; i < sends; i++) {
        sent[i] = filled_buffer(out[i], out[i] * 3 + i, key_of(rank, out[i]));
        MPI_Isend(sent[i].data, sent[i].length, MPI_BYTE, next, 1, WORLD, &requests[receives + i]);
    }
    if (!expected)
        signal_ring(next, prev);
    for (int i = 0; !expected && i < receives; i++)
        MPI_Irecv(got[i].data, got[i].length, MPI_BYTE, prev, 1, WORLD, &requests[i]);
    MPI_Waitall(sends + receives, requests, statuses);

    for (int i = 0; i < receives; i++) {
        CHECK_STATUS(&statuses[i], prev, 1, in[i]);
        CONSUME(got[i], in[i], key_of(prev, in[i]));
    }
    for (int i = 0; i < sends; i++)
        CONSUME(sent[i], out[i], key_of(rank, out[i]));
    free(sent);
    free(got);
    free(requests);
    free(statuses);
}

static void sweep(bool expected)
{
    size_t out[MOST_LENGTHS], in[MOST_LENGTHS];
    int sends = share_of(rank, out), receives = share_of(prev, in), sent = 0, received = 0;
    for (size_t below = 384; below <= capped(4 * MIB) * 2; below *= 2) {
        int send_end = batch_end(out, sends, sent, below);
        int receive_end = batch_end(in, receives, received, below);
        exchange(out + sent, send_end - sent, in + received, receive_end - received, expected);
        sent = send_end;
        received = receive_end;
    }
    CHECK(sent == sends && received == receives, "the sweep left lengths out");
}

static void expected(void)
{
    sweep(true);
}

static void unexpected(void)
{
    sweep(false);
}

/* Blocking calls take other paths than MPI_Isend, and the buffer is reused at once. */
static void blocking(void)
{
    size_t lengths[MOST_LENGTHS];
    int count = share_of(prev, lengths);
    struct buffer *got = allocate(count * sizeof *got);
    MPI_Request *requests = allocate(count * sizeof *requests);
    int receives = batch_end(lengths, count, 0, 20 * KIB);
    for (int i = 0; i < receives; i++) {
        got[i] = blank_buffer(lengths[i], i);
        MPI_Irecv(got[i].data, got[i].length, MPI_BYTE, prev, 0, WORLD, &requests[i]);
    }

    char *scratch = allocate(21 * KIB);
    int sends = batch_end(lengths, share_of(rank, lengths), 0, 20 * KIB);
    for (int i = 0; i < sends; i++) {
        fill(scratch + i % 8, lengths[i], key_of(rank, i));
        MPI_Send(scratch + i % 8, (int)lengths[i], MPI_BYTE, next, 0, WORLD);
    }
    MPI_Waitall(receives, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < receives; i++)
        CONSUME(got[i], got[i].length, key_of(prev, i));
    free(scratch);
    free(requests);
    free(got);
}

/* Read-only send buffers, with both buffers ending at an unmapped page. The mappings are made
 * anew each time, probably at the same addresses, which a registration cache has to notice. */
static void page_edges(void)
{
    const size_t page = 64 * KIB; /* a multiple of every page size */
    for (int step = 0; step < 2 * LADDER_STEPS; step++) {
        size_t length = ladder(step / 2), span = (length / page + 1) * page;
        char *maps[2];
        for (int i = 0; i < 2; i++) {
            maps[i] = mmap(NULL, span + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            CHECK(maps[i] != MAP_FAILED && !mprotect(maps[i], span, PROT_READ | PROT_WRITE), "mmap");
        }
        char *out = maps[0] + span - length, *in = maps[1] + span - length;
        fill(out, length, key_of(rank, step));
        CHECK(!mprotect(maps[0], span, PROT_READ), "mprotect");
        MPI_Sendrecv(out, (int)length, MPI_BYTE, next, 0, in, (int)length, MPI_BYTE, prev, 0, WORLD,
                     MPI_STATUS_IGNORE);
        CHECK(first_difference(in, length, key_of(prev, step)) == length, "%zu bytes differ", length);
        munmap(maps[0], span + page);
        munmap(maps[1], span + page);
    }
}

static void to_self(void)
{
    for (int step = 0; step < LADDER_STEPS; step++) {
        struct buffer out = filled_buffer(ladder(step), step, key_of(rank, step));
        struct buffer in = blank_buffer(ladder(step), 3 * step);
        MPI_Sendrecv(out.data, out.length, MPI_BYTE, rank, 0, in.data, in.length, MPI_BYTE, rank, 0,
                     WORLD, MPI_STATUS_IGNORE);
        CONSUME(in, ladder(step), key_of(rank, step));
        discard(out);
    }
}

const struct test_case size_cases[] = {
    {"sizes.expected", expected, ALWAYS}, {"sizes.unexpected", unexpected, ALWAYS},
    {"sizes.blocking", blocking, ALWAYS}, {"sizes.page_edges", page_edges, ALWAYS},
    {"sizes.to_self", to_self, ALWAYS},   {0},
};
