/* Two ranks, with buffers on the host or on the device of pretend_accelerator.c. The argument is
 * `messages`, `collectives`, `windows` for puts and gets whose origin is on the device, `long` for
 * long messages alone, or `refusal` for windows that are on the device themselves. */
#include "program.h"

#include "pretend_device.h"

enum { MOST = 1 << 20, BLOCK = 24, STRIDE = 40, GAP = 0xee };
enum kind { HOST = 0, DEVICE = 1, STRIDED = 2, KINDS = 4 };
static MPI_Datatype types[2];

struct data {
    void *buffer;
    MPI_Datatype type;
    int blocks, stride;
};

/* One of two buffers of a kind, with room for `blocks` and nothing in it. */
static struct data empty(int which, int kind, int blocks)
{
    static unsigned char memory[2][2][2 * MOST];
    void *buffer = kind & DEVICE ? to_device(memory[DEVICE][which]) : memory[HOST][which];
    struct data made = {buffer, types[kind / STRIDED], blocks, kind & STRIDED ? STRIDE : BLOCK};
    memset(behind(buffer), GAP, (blocks + 1) * made.stride);
    return made;
}

static unsigned char byte_of(int key, int block, int at)
{
    return at < BLOCK ? (key * 37 + block * BLOCK + at) % 233 : GAP;
}

static struct data filled(int which, int kind, int blocks, int key)
{
    struct data made = empty(which, kind, blocks);
    for (int block = 0; block < blocks; block++)
        for (int at = 0; at < BLOCK; at++)
            behind(made.buffer)[block * made.stride + at] = byte_of(key, block, at);
    return made;
}

static void verify(struct data data, int key, const char *what)
{
    const unsigned char *bytes = behind(data.buffer);
    for (int block = 0; block <= data.blocks; block++)
        for (int at = 0; at < data.stride; at++)
            CHECK(*bytes++ == (block < data.blocks ? byte_of(key, block, at) : GAP),
                  "%s of kind %d: block %d of %d is wrong", what, key, block, data.blocks);
}

enum way { EXPECTED, UNEXPECTED, MATCHED, PERSISTENT, BUFFERED, WAYS };

static void message(struct data out, struct data in, enum way way)
{
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Message matched;
    switch (way) {
    case EXPECTED:
        MPI_Irecv(in.buffer, in.blocks, in.type, prev, 0, WORLD, requests);
        MPI_Barrier(WORLD);
        MPI_Send(out.buffer, out.blocks, out.type, next, 0, WORLD);
        break;
    case UNEXPECTED:
        MPI_Isend(out.buffer, out.blocks, out.type, next, 0, WORLD, requests);
        MPI_Probe(prev, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in.buffer, in.blocks, in.type, prev, 0, WORLD, MPI_STATUS_IGNORE);
        break;
    case MATCHED:
        MPI_Issend(out.buffer, out.blocks, out.type, next, 0, WORLD, requests);
        MPI_Mprobe(prev, 0, WORLD, &matched, MPI_STATUS_IGNORE);
        MPI_Mrecv(in.buffer, in.blocks, in.type, &matched, MPI_STATUS_IGNORE);
        break;
    case PERSISTENT:
        MPI_Recv_init(in.buffer, in.blocks, in.type, prev, 0, WORLD, requests);
        MPI_Send_init(out.buffer, out.blocks, out.type, next, 0, WORLD, requests + 1);
        MPI_Startall(2, requests);
        break;
    default:
        MPI_Bsend(out.buffer, out.blocks, out.type, next, 0, WORLD);
        MPI_Recv(in.buffer, in.blocks, in.type, prev, 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; way == PERSISTENT && i < 2; i++)
        MPI_Request_free(requests + i);
}

static void messages(int blocks)
{
    static char room[4 * MOST];
    void *detached;
    int size = sizeof room;
    for (int kinds = 0; kinds < KINDS * KINDS * WAYS; kinds++) {
        struct data out = filled(0, kinds % KINDS, blocks, kinds);
        struct data in = empty(1, kinds / KINDS % KINDS, blocks);
        MPI_Buffer_attach(room, sizeof room);
        message(out, in, kinds / KINDS / KINDS);
        MPI_Buffer_detach(&detached, &size);
        verify(in, kinds, "a message");
    }
}

/* Each rank has a kind of its own. */
static void collectives(int blocks)
{
    for (int kinds = 0; kinds < KINDS * KINDS; kinds++) {
        int kind = rank ? kinds / KINDS : kinds % KINDS;
        struct data data = rank ? empty(0, kind, blocks) : filled(0, kind, blocks, kinds);
        MPI_Bcast(data.buffer, blocks, data.type, 0, WORLD);
        verify(data, kinds, "a broadcast");
        struct data in = empty(1, kind, 2 * (blocks / 2));
        MPI_Alltoall(data.buffer, blocks / 2, data.type, in.buffer, blocks / 2, in.type, WORLD);
        for (int from = 0; from < 2; from++) {
            size_t half = blocks / 2 * in.stride;
            CHECK(!memcmp(behind(in.buffer) + from * half, behind(data.buffer) + rank * half, half),
                  "an all-to-all of kind %d and %d blocks is wrong", kinds, blocks);
        }
    }
}

static void windows(int blocks)
{
    struct data exposed = empty(1, HOST, blocks);
    MPI_Win window;
    MPI_Win_create(exposed.buffer, blocks * BLOCK, 1, MPI_INFO_NULL, WORLD, &window);
    for (int kind = DEVICE; kind < KINDS; kind += STRIDED) {
        struct data out = filled(0, kind, blocks, kind), in = empty(1, kind, blocks);
        MPI_Win_fence(0, window);
        MPI_Put(out.buffer, blocks, out.type, next, 0, blocks, exposed.type, window);
        MPI_Win_fence(0, window);
        verify(exposed, kind, "a put");
        MPI_Get(in.buffer, blocks, in.type, next, 0, blocks, exposed.type, window);
        MPI_Win_fence(0, window);
        verify(in, kind, "a get");
    }
    MPI_Win_free(&window);
}

static void long_messages(void)
{
    for (int kinds = 1; kinds < 4; kinds++) {
        struct data out = filled(0, kinds % 2, MOST / BLOCK, kinds), in = empty(1, kinds / 2, out.blocks);
        message(out, in, EXPECTED);
        verify(in, kinds, "a long message");
    }
}

/* Only rank 1 has memory on the device, and both have to learn of it. */
static void refusal(void)
{
    void *memory = empty(0, rank ? DEVICE : HOST, 1).buffer;
    MPI_Win window;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_create(memory, BLOCK, 1, MPI_INFO_NULL, WORLD, &window) != MPI_SUCCESS, "it was made");
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    int error = MPI_Win_attach(window, memory, BLOCK);
    CHECK(error == (rank ? MPI_ERR_RMA_ATTACH : MPI_SUCCESS), "attaching gave %d", error);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    start();
    MPI_Type_contiguous(BLOCK, MPI_BYTE, &types[0]);
    MPI_Type_create_resized(types[0], 0, STRIDE, &types[1]);
    MPI_Type_commit(&types[0]);
    MPI_Type_commit(&types[1]);
    CHECK(argc == 2 && ranks == 2, "this takes one argument and two ranks");
    if (*argv[1] == 'l' || *argv[1] == 'r')
        (*argv[1] == 'l' ? long_messages : refusal)();
    else
        for (int blocks = 1; blocks * BLOCK <= MOST; blocks = blocks * 12 + 1)
            (*argv[1] == 'm' ? messages : *argv[1] == 'c' ? collectives : windows)(blocks);
    return finish();
}
