/* Seeded random traffic. Every rank derives the same plan for a round, plays its part in an order
 * of its own, and verifies every byte that it receives. */
#include "conformance.h"

struct message {
    int peer, tag;
    size_t length;
    uint64_t key;
    bool synchronous, strided, taken;
    struct buffer buffer;
};

struct round {
    MPI_Comm comm;
    uint64_t state; /* this rank's own choices */
    struct message *out, *in;
    int sends, receives;
    MPI_Request *requests; /* receives, then sends */
};

/* Each power of two is equally likely, but only one message in 16 may pass 16 KiB. */
static size_t random_length(uint64_t *state)
{
    size_t bits = random_below(state, random_below(state, 16) ? 15 : 22);
    return capped(random_below(state, ((size_t)1 << bits) + 1));
}

static void plan(struct round *round, uint64_t state, int messages)
{
    for (int i = 0; i < messages; i++) {
        int from = (int)random_below(&state, ranks), to = (int)random_below(&state, ranks);
        if (to == from) /* makes messages to oneself rarer */
            to = (int)random_below(&state, ranks);
        struct message message = {.length = random_length(&state)};
        message.key = random_next(&state);
        message.tag = (int)random_below(&state, 4);
        message.synchronous = !random_below(&state, 8);
        message.strided = !random_below(&state, 8) && message.length < 256 * KIB;
        message.peer = to;
        if (from == rank)
            round->out[round->sends++] = message;
        message.peer = from;
        if (to == rank)
            round->in[round->receives++] = message;
    }
}

static void start_send(struct round *round, int i)
{
    struct message *m = &round->out[i];
    request_send *send = m->synchronous ? MPI_Issend : MPI_Isend;
    MPI_Request *request = &round->requests[round->receives + i];
    size_t gap = m->strided ? 7 : 0, head = m->length / 3;
    m->buffer = blank_buffer(m->length + gap, (unsigned)random_next(&round->state));
    fill(m->buffer.data, m->length, m->key);
    if (!m->strided) {
        send(m->buffer.data, m->buffer.length, MPI_BYTE, m->peer, m->tag, round->comm, request);
        return;
    }
    MPI_Datatype type;
    memmove(m->buffer.data + head + gap, m->buffer.data + head, m->length - head);
    MPI_Type_indexed(2, (int[]){(int)head, (int)(m->length - head)}, (int[]){0, (int)(head + gap)},
                     MPI_BYTE, &type);
    MPI_Type_commit(&type);
    send(m->buffer.data, 1, type, m->peer, m->tag, round->comm, request);
    MPI_Type_free(&type);
}

/* Receives are posted in the order of the plan, so MPI_ANY_TAG has only one right match. */
static void start_receive(struct round *round, int i)
{
    struct message *m = &round->in[i];
    uint64_t choice = random_next(&round->state);
    m->buffer = blank_buffer(m->length + (choice & 1) * 9, (unsigned)(choice >> 8));
    MPI_Irecv(m->buffer.data, m->buffer.length, MPI_BYTE, m->peer, choice & 2 ? MPI_ANY_TAG : m->tag,
              round->comm, &round->requests[i]);
}

/* Takes whatever has arrived, which must be the oldest outstanding message of its sender. */
static bool receive_any(struct round *round)
{
    MPI_Message handle;
    MPI_Status status;
    int found, i = 0;
    MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, round->comm, &found, &handle, &status);
    if (!found)
        return false;
    while (i < round->receives && (round->in[i].taken || round->in[i].peer != status.MPI_SOURCE))
        i++;
    CHECK(i < round->receives, "one message too many from rank %d", status.MPI_SOURCE);
    struct message *m = &round->in[i];
    CHECK_STATUS(&status, m->peer, m->tag, m->length);
    m->taken = true;
    m->buffer = blank_buffer(m->length, (unsigned)random_next(&round->state));
    MPI_Imrecv(m->buffer.data, m->buffer.length, MPI_BYTE, &handle, &round->requests[i]);
    return true;
}

static void play(struct round *round)
{
    bool probing = !random_below(&round->state, 3);
    size_t send_bias = 1 + random_below(&round->state, 7);
    int sent = 0, received = 0, found;
    while (sent < round->sends || received < round->receives) {
        bool may_send = sent < round->sends;
        if (may_send && (received == round->receives || random_below(&round->state, 8) < send_bias))
            start_send(round, sent++);
        else if (probing)
            received += receive_any(round);
        else
            start_receive(round, received++);
        if (!random_below(&round->state, 32))
            MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, round->comm, &found, MPI_STATUS_IGNORE);
    }
}

/* `comm` numbers its ranks as MPI_COMM_WORLD does. The caller keeps rounds apart by a collective. */
void random_round(MPI_Comm comm, uint64_t round_seed, int messages)
{
    struct round round = {
        .comm = comm,
        .state = key_of(rank, round_seed),
        .out = allocate(messages * sizeof(struct message)),
        .in = allocate(messages * sizeof(struct message)),
        .requests = allocate(2 * messages * sizeof(MPI_Request)),
    };
    MPI_Status *statuses = allocate(2 * messages * sizeof *statuses);
    plan(&round, key_of(-1, round_seed), messages);
    play(&round);
    MPI_Waitall(round.receives + round.sends, round.requests, statuses);
    for (int i = 0; i < round.receives; i++) {
        struct message *m = &round.in[i];
        CHECK_STATUS(&statuses[i], m->peer, m->tag, m->length);
        CONSUME(m->buffer, m->length, m->key);
    }
    for (int i = 0; i < round.sends; i++)
        discard(round.out[i].buffer);
    free(statuses);
    free(round.out);
    free(round.in);
    free(round.requests);
}

static void traffic(void)
{
    double end = MPI_Wtime() + seconds;
    for (int round = 0, more = 1; more; round++) {
        random_round(WORLD, round, ranks * (20 + (int)(180 * scale)));
        more = seconds > 0 ? MPI_Wtime() < end : round < scaled(30);
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_LAND, WORLD);
    }
}

const struct test_case random_cases[] = {
    {"random.traffic", traffic, ALWAYS},
    {0},
};
