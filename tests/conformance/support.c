/* Lengths, repeatable data and guarded buffers. */
#include "conformance.h"

enum { GUARD = 64 };
static const uint64_t GOLDEN = 0x9e3779b97f4a7c15;

int scaled(int count)
{
    int share = (int)(count * scale * (ranks > 2 ? 2.0 / ranks : 1));
    return share > 0 ? share : 1;
}

size_t capped(size_t length)
{
    size_t most = (size_t)(4 * MIB * scale);
    if (most < 64 * KIB)
        most = 64 * KIB;
    most += 8;
    return length < most ? length : most;
}

size_t ladder(int step)
{
    static const size_t lengths[LADDER_STEPS] = {0, 1, 40, 300, 3001, 20011, 70001, 600011};
    size_t length = lengths[step % LADDER_STEPS];
    return capped(ranks > 4 && length > 150001 ? 150001 : length);
}

static uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * GOLDEN;
    value = (value ^ value >> 29) * GOLDEN;
    return value ^ value >> 32;
}

uint64_t random_next(uint64_t *state)
{
    return mix(*state += GOLDEN);
}

size_t random_below(uint64_t *state, size_t bound)
{
    return random_next(state) % bound;
}

uint64_t key_of(int sender, uint64_t number)
{
    return mix(mix(mix(seed) + sender) + number);
}

void *allocate(size_t length)
{
    void *data = calloc(length ? length : 1, 1);
    CHECK(data, "cannot allocate %zu bytes", length);
    return data;
}

/* No word repeats, so data that lands at the wrong offset is noticed. */
static uint64_t word_at(size_t offset, uint64_t key)
{
    return key + offset / 8 * GOLDEN;
}

void fill(void *data, size_t length, uint64_t key)
{
    size_t at = 0;
    for (; at + 8 <= length; at += 8, key += GOLDEN)
        memcpy((char *)data + at, &key, 8);
    memcpy((char *)data + at, &key, length - at);
}

size_t first_difference(const void *data, size_t length, uint64_t key)
{
    const unsigned char *bytes = data;
    size_t at = 0;
    for (uint64_t word = key; at + 8 <= length && !memcmp(bytes + at, &word, 8); word += GOLDEN)
        at += 8;
    for (; at < length; at++) {
        uint64_t word = word_at(at, key);
        if (bytes[at] != ((unsigned char *)&word)[at % 8])
            break;
    }
    return at;
}

struct buffer blank_buffer(size_t length, unsigned skew)
{
    size_t front = GUARD + skew % GUARD, total = front + length + GUARD;
    unsigned char *block = malloc(total);
    CHECK(block, "cannot allocate %zu bytes", total);
    memset(block, BLANK, total);
    return (struct buffer){block, block + front, (int)length};
}

struct buffer filled_buffer(size_t length, unsigned skew, uint64_t key)
{
    struct buffer buffer = blank_buffer(length, skew);
    fill(buffer.data, length, key);
    return buffer;
}

void discard(struct buffer buffer)
{
    free(buffer.block);
}

static bool is_blank(const unsigned char *from, const unsigned char *to)
{
    return *from == BLANK && !memcmp(from, from + 1, to - from - 1);
}

void consume(const char *file, int line, struct buffer buffer, size_t length, uint64_t key)
{
    size_t wrong = first_difference(buffer.data, length, key);
    if (wrong < length)
        fail(file, line, "byte %zu of %zu is wrong (%#x)", wrong, length, buffer.data[wrong]);
    if (!is_blank(buffer.block, buffer.data))
        fail(file, line, "bytes before a message of %zu were overwritten", length);
    if (!is_blank(buffer.data + length, buffer.data + buffer.length + GUARD))
        fail(file, line, "bytes after a message of %zu were overwritten", length);
    discard(buffer);
}

void check_status(const char *file, int line, const MPI_Status *status, int source, int tag,
                  size_t length)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    if (status->MPI_SOURCE != source || status->MPI_TAG != tag || (size_t)count != length)
        fail(file, line, "got %d bytes from rank %d with tag %d, expected %zu from %d with tag %d",
             count, status->MPI_SOURCE, status->MPI_TAG, length, source, tag);
}

struct sends begin_sends(int most)
{
    return (struct sends){allocate(most * sizeof(struct buffer)),
                          allocate(most * sizeof(MPI_Request)), 0};
}

void post_send(struct sends *sends, size_t length, uint64_t key, int to, int tag, MPI_Comm comm)
{
    int i = sends->count++;
    struct buffer out = sends->buffers[i] = filled_buffer(length, (unsigned)key, key);
    MPI_Isend(out.data, out.length, MPI_BYTE, to, tag, comm, &sends->requests[i]);
}

void finish_sends(struct sends sends)
{
    MPI_Waitall(sends.count, sends.requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < sends.count; i++)
        discard(sends.buffers[i]);
    free(sends.buffers);
    free(sends.requests);
}

struct receive post_receive(size_t room, int from, int tag, MPI_Comm comm)
{
    struct receive in = {blank_buffer(room, (unsigned)room + tag), MPI_REQUEST_NULL};
    MPI_Irecv(in.buffer.data, in.buffer.length, MPI_BYTE, from, tag, comm, &in.request);
    return in;
}

void finish_receive(const char *file, int line, struct receive in, int from, int tag, size_t length,
                    uint64_t key)
{
    MPI_Status status;
    MPI_Wait(&in.request, &status);
    check_status(file, line, &status, from, tag, length);
    consume(file, line, in.buffer, length, key);
}

void signal_ring(int to, int from)
{
    enum { SIGNAL_TAG = 32000 };
    MPI_Sendrecv(NULL, 0, MPI_BYTE, to, SIGNAL_TAG, NULL, 0, MPI_BYTE, from, SIGNAL_TAG, WORLD,
                 MPI_STATUS_IGNORE);
}

void attach_send_buffer(int ladders)
{
    size_t room = 0;
    for (int i = 0; i < ladders * LADDER_STEPS; i++)
        room += ladder(i) + MPI_BSEND_OVERHEAD;
    room = 2 * room + 64 * KIB; /* Open MPI's allocator rounds up */
    MPI_Buffer_attach(allocate(room), (int)room);
}

void detach_send_buffer(void)
{
    void *data;
    int room;
    MPI_Buffer_detach(&data, &room);
    free(data);
}
