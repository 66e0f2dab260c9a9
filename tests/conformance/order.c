/* Matching: order between two ranks, wildcards, tags and communicators. */
#include "conformance.h"

/* Short and long messages alternate, so that they would overtake each other if they could. */
static size_t length_of(int number)
{
    return ladder(number % 16 == 15 ? 6 : number * 5 % 6);
}

static void non_overtaking(void)
{
    int count = 16 + scaled(200);
    struct sends sends = begin_sends(count);
    for (int i = 0; i < count; i++)
        post_send(&sends, length_of(i), key_of(rank, i), next, i % 5, WORLD);
    for (int i = 0; i < count; i++) {
        struct receive in = post_receive(length_of(i), prev, MPI_ANY_TAG, WORLD);
        FINISH_RECEIVE(in, prev, i % 5, length_of(i), key_of(prev, i));
    }
    finish_sends(sends);
}

static void reversed_tags(void)
{
    int count = 16 + scaled(200);
    struct sends sends = begin_sends(count);
    for (int i = 0; i < count; i++)
        post_send(&sends, length_of(i), key_of(rank, i), next, i, WORLD);
    for (int i = count - 1; i >= 0; i--) {
        struct receive in = post_receive(length_of(i), prev, i, WORLD);
        FINISH_RECEIVE(in, prev, i, length_of(i), key_of(prev, i));
    }
    finish_sends(sends);
}

/* A message goes to the oldest receive that matches it, whichever wildcards that one has. */
static void oldest_receive_wins(void)
{
    enum { MESSAGES = 32, TAG = 7 };
    struct receive in[MESSAGES];
    uint64_t state = seed;
    for (int i = 0; i < MESSAGES; i++) {
        size_t wild = random_below(&state, 4);
        in[i] = post_receive(length_of(i), wild & 1 ? MPI_ANY_SOURCE : prev,
                             wild & 2 ? MPI_ANY_TAG : TAG, WORLD);
    }
    MPI_Barrier(WORLD); /* its messages must not match MPI_ANY_TAG */
    struct sends sends = begin_sends(MESSAGES);
    for (int i = 0; i < MESSAGES; i++)
        post_send(&sends, length_of(i), key_of(rank, i), next, TAG, WORLD);
    for (int i = 0; i < MESSAGES; i++)
        FINISH_RECEIVE(in[i], prev, TAG, length_of(i), key_of(prev, i));
    finish_sends(sends);
}

static void any_source(void)
{
    int each = 4 + scaled(60), *seen = allocate(ranks * sizeof *seen);
    struct sends sends = begin_sends(each * ranks);
    for (int i = 0; i < each; i++)
        for (int to = 0; to < ranks; to++)
            post_send(&sends, length_of(i), key_of(rank, i * ranks + to), to, i, WORLD);
    for (int left = each * ranks; left > 0; left--) {
        struct buffer in = blank_buffer(ladder(6), left);
        MPI_Status status;
        MPI_Recv(in.data, in.length, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int from = status.MPI_SOURCE, i = seen[from]++;
        CHECK_STATUS(&status, from, i, length_of(i));
        CONSUME(in, length_of(i), key_of(from, i * ranks + rank));
    }
    finish_sends(sends);
    free(seen);
}

/* Tags that differ in a single bit, up to MPI_TAG_UB, stay apart. */
static void tag_bits(void)
{
    int *bound, found, tags[33] = {0}, count = 1;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &found);
    CHECK(found && *bound >= 32767, "MPI_TAG_UB is too small");
    for (long bit = 1; bit < *bound; bit *= 2)
        tags[count++] = (int)bit;
    tags[count++] = *bound;

    struct sends sends = begin_sends(count);
    for (int i = 0; i < count; i++)
        post_send(&sends, 8, key_of(rank, i), next, tags[i], WORLD);
    for (int i = count - 1; i >= 0; i--)
        FINISH_RECEIVE(post_receive(8, prev, tags[i], WORLD), prev, tags[i], 8, key_of(prev, i));
    finish_sends(sends);
}

static void tag_past_the_bound(void)
{
    MPI_Comm comm;
    int *bound, found, class;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &bound, &found);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Send(NULL, 0, MPI_BYTE, next, (int)(*bound + 1u), comm), &class);
    CHECK(class == MPI_ERR_TAG, "the tag after %d gave error class %d", *bound, class);
    MPI_Comm_free(&comm);
}

/* Communicators stay apart, number ranks their own way, and have their ids reused. */
static void communicators(void)
{
    for (int round = 0; round < 1 + scaled(4); round++) {
        MPI_Comm copy, mirror;
        MPI_Comm_dup(WORLD, &copy);
        MPI_Comm_split(WORLD, 0, -rank, &mirror);
        size_t length = ladder(2 + round * 3 % 5);
        int mirror_prev = ranks - 1 - prev;

        struct sends sends = begin_sends(3);
        post_send(&sends, length, key_of(rank, 0), next, 0, WORLD);
        post_send(&sends, length, key_of(rank, 1), next, 0, copy);
        post_send(&sends, length, key_of(rank, 2), ranks - 1 - next, 0, mirror);
        struct receive in = post_receive(length, MPI_ANY_SOURCE, MPI_ANY_TAG, mirror);
        FINISH_RECEIVE(in, mirror_prev, 0, length, key_of(prev, 2));
        in = post_receive(length, MPI_ANY_SOURCE, MPI_ANY_TAG, copy);
        FINISH_RECEIVE(in, prev, 0, length, key_of(prev, 1));
        FINISH_RECEIVE(post_receive(length, prev, 0, WORLD), prev, 0, length, key_of(prev, 0));
        finish_sends(sends);
        MPI_Comm_free(&copy);
        MPI_Comm_free(&mirror);
    }
}

static void intercommunicator(void)
{
    if (ranks < 2)
        return;
    MPI_Comm half, inter;
    int side = rank % 2, remote;
    MPI_Comm_split(WORLD, side, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - side, 9, &inter);
    MPI_Comm_remote_size(inter, &remote);
    struct sends sends = begin_sends(remote);
    for (int to = 0; to < remote; to++)
        post_send(&sends, ladder(5), key_of(rank, to), to, 3, inter);
    for (int from = 0; from < remote; from++)
        FINISH_RECEIVE(post_receive(ladder(5), from, 3, inter), from, 3, ladder(5),
                       key_of(2 * from + 1 - side, rank / 2));
    finish_sends(sends);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

/* More messages to one peer than a 16-bit sequence number can count. */
static void sequence_wrap(void)
{
    enum { WINDOW = 1000 };
    int in[WINDOW], out[WINDOW];
    MPI_Request requests[2 * WINDOW];
    int last = ranks - 1, windows = 1 + (int)(69 * scale * scale);
    for (int window = 0; window < windows; window++) {
        int posted = 0;
        for (int i = 0; rank == last && i < WINDOW; i++)
            MPI_Irecv(&in[i], 1, MPI_INT, 0, 0, WORLD, &requests[posted++]);
        for (int i = 0; rank == 0 && i < WINDOW; i++) {
            out[i] = window * WINDOW + i;
            MPI_Isend(&out[i], 1, MPI_INT, last, 0, WORLD, &requests[posted++]);
        }
        MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; rank == last && i < WINDOW; i++)
            CHECK(in[i] == window * WINDOW + i, "message %d came as %d", in[i], window * WINDOW + i);
    }
}

const struct test_case order_cases[] = {
    {"order.non_overtaking", non_overtaking, ALWAYS},
    {"order.reversed_tags", reversed_tags, ALWAYS},
    {"order.oldest_receive_wins", oldest_receive_wins, ALWAYS},
    {"order.any_source", any_source, ALWAYS},
    {"order.tag_bits", tag_bits, ALWAYS},
    {"order.tag_past_the_bound", tag_past_the_bound, ALWAYS},
    {"order.communicators", communicators, ALWAYS},
    {"order.intercommunicator", intercommunicator, ALWAYS},
    {"order.sequence_wrap", sequence_wrap, ALWAYS},
    {0},
};
