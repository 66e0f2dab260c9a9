/* Derived datatypes against type maps that the test keeps itself, since Open MPI's own MPI_Pack is
 * not right for every type. */
#include "conformance.h"

#include <malloc.h>
#include <pthread.h>

/* A type, and the offset of each of an item's bytes in their packed order. */
struct mapped {
    MPI_Datatype type;
    int size;
    MPI_Aint *map;
};

/* The basic elements of a type are all of one kind. Pairs have a gap of their own. */
static struct mapped basic(MPI_Datatype element)
{
    struct mapped made;
    MPI_Type_dup(element, &made.type);
    MPI_Type_size(element, &made.size);
    made.map = allocate(made.size * sizeof *made.map);
    for (int i = 0; i < made.size; i++)
        made.map[i] = element == MPI_SHORT_INT && i >= 2 ? i + 2 : i;
    return made;
}

static void release(struct mapped mapped)
{
    MPI_Type_free(&mapped.type);
    free(mapped.map);
}

static MPI_Aint extent_of(struct mapped mapped)
{
    MPI_Aint lower, extent;
    MPI_Type_get_extent(mapped.type, &lower, &extent);
    return extent;
}

/* Adds `count` items of `part`, the first of them at `offset`. */
static void append(struct mapped *whole, struct mapped part, MPI_Aint offset, int count)
{
    MPI_Aint extent = extent_of(part);
    whole->map = realloc(whole->map, (whole->size + count * part.size + 1) * sizeof *whole->map);
    for (int item = 0; item < count; item++)
        for (int i = 0; i < part.size; i++)
            whole->map[whole->size++] = offset + item * extent + part.map[i];
}

static struct mapped hvector(struct mapped part, int count, int block, MPI_Aint stride)
{
    struct mapped made = {0};
    MPI_Type_create_hvector(count, block, stride, part.type, &made.type);
    for (int i = 0; i < count; i++)
        append(&made, part, i * stride, block);
    release(part);
    return made;
}

static struct mapped subarray(uint64_t *state, struct mapped part)
{
    struct mapped made = {0};
    int all[3], some[3], first[3];
    for (int i = 0; i < 3; i++) {
        some[i] = 1 + random_below(state, 4), first[i] = random_below(state, 2);
        all[i] = first[i] + some[i] + random_below(state, 2);
    }
    MPI_Type_create_subarray(3, all, some, first, MPI_ORDER_C, part.type, &made.type);
    for (int x = first[0]; x < first[0] + some[0]; x++)
        for (int y = first[1]; y < first[1] + some[1]; y++)
            append(&made, part, ((x * all[1] + y) * all[2] + first[2]) * extent_of(part), some[2]);
    release(part);
    return made;
}

static MPI_Aint gap(uint64_t *state)
{
    return (MPI_Aint[]){0, 0, 1, 4, 4, 8, 12, 40}[random_below(state, 8)];
}

/* A type whose items lie within their extent from offset 0, and in which nothing overlaps. */
static struct mapped random_type(uint64_t *state, MPI_Datatype element, int depth)
{
    if (depth == 0)
        return basic(element);
    struct mapped made = {0}, part = random_type(state, element, depth - 1);
    int form = random_below(state, 4), count = 1 + random_below(state, 5);
    if (form == 0 && part.size < 100)
        return subarray(state, part);
    if (form <= 1) {
        int block = 1 + random_below(state, 3);
        MPI_Aint stride = block * extent_of(part) + gap(state);
        made = hvector(part, count, block, random_below(state, 4) ? stride : -stride);
    } else {
        /* Fields of the part and of the basic element, some empty, placed from any one onwards. */
        struct mapped one = basic(element), fields[5];
        MPI_Datatype types[5];
        MPI_Aint offsets[5], end = gap(state);
        int blocks[5], start = random_below(state, count);
        for (int i = 0; i < count; i++) {
            int at = (start + i) % count;
            fields[at] = form == 2 || random_below(state, 2) ? part : one;
            types[at] = fields[at].type, blocks[at] = (i == 0) + random_below(state, 3);
            offsets[at] = end;
            end += blocks[at] * extent_of(fields[at]) + gap(state);
        }
        if (form == 2)
            MPI_Type_create_hindexed(count, blocks, offsets, part.type, &made.type);
        else
            MPI_Type_create_struct(count, blocks, offsets, types, &made.type);
        for (int i = 0; i < count; i++)
            append(&made, fields[i], offsets[i], blocks[i]);
        release(one);
        release(part);
    }
    MPI_Aint low = made.map[0], high = low;
    for (int i = 0; i < made.size; i++)
        low = made.map[i] < low ? made.map[i] : low, high = made.map[i] > high ? made.map[i] : high;
    struct mapped placed = {0};
    MPI_Datatype moved;
    MPI_Type_create_hindexed(1, (int[]){1}, (MPI_Aint[]){-low}, made.type, &moved);
    MPI_Type_create_resized(moved, 0, high - low + 1 + gap(state), &placed.type);
    MPI_Type_free(&moved);
    append(&placed, made, -low, 1);
    release(made);
    return placed;
}

/* Room for `count` items, whose first `length` packed bytes are those of `key`. */
static struct buffer spread(struct mapped mapped, int count, int length, uint64_t key)
{
    MPI_Aint extent = extent_of(mapped);
    struct buffer packed = filled_buffer(length, 0, key), made = blank_buffer(count * extent, 0);
    for (int done = 0, item = 0; done < length; item++)
        for (int i = 0; i < mapped.size && done < length; i++)
            made.data[item * extent + mapped.map[i]] = packed.data[done++];
    discard(packed);
    return made;
}

/* Sends at least `length` bytes to the next rank, which may have a receive posted or not. */
static void transfer(struct mapped from, struct mapped into, int length, int round, int tag)
{
    int count = length / from.size + 1, room = (count * from.size - 1) / into.size + 1;
    length = count * from.size;
    struct buffer out = spread(from, count, length, key_of(rank, round));
    struct buffer in = spread(into, room, 0, 0);
    struct buffer wanted = spread(into, room, length, key_of(prev, round));
    MPI_Request request;
    if (round % 2) {
        MPI_Irecv(in.data, room, into.type, prev, tag, WORLD, &request);
        MPI_Send(out.data, count, from.type, next, tag, WORLD);
    } else {
        MPI_Isend(out.data, count, from.type, next, tag, WORLD, &request);
        MPI_Probe(prev, tag, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in.data, room, into.type, prev, tag, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(in.data, wanted.data, in.length), "round %d, of %d bytes, differs, or its gaps do",
          round, length);
    discard(out);
    discard(in);
    discard(wanted);
}

static struct mapped committed(struct mapped mapped)
{
    MPI_Type_commit(&mapped.type);
    return mapped;
}

/* Blocks that lie no multiple of their element's size apart, as in packed records. */
static void odd_strides(void)
{
    const struct {
        MPI_Datatype element;
        int count, block, stride;
    } shapes[] = {
        {MPI_DOUBLE, 3, 2, 20}, {MPI_DOUBLE, 3, 1, 12}, {MPI_DOUBLE, 5, 1, 20},
        {MPI_DOUBLE, 7, 3, 28}, {MPI_FLOAT, 2, 1, 6},   {MPI_C_DOUBLE_COMPLEX, 3, 1, 24},
    };
    for (int i = 0; i < COUNT(shapes); i++) {
        MPI_Datatype element = shapes[i].element;
        struct mapped flat = committed(basic(element));
        struct mapped odd =
            committed(hvector(basic(element), shapes[i].count, shapes[i].block, shapes[i].stride));
        for (int round = 0; round < 6; round++) {
            int length = round < 3 ? capped(300 * KIB) : 100;
            transfer(round % 3 == 1 ? flat : odd, round % 3 == 2 ? flat : odd, length, i + round, 0);
        }
        release(flat);
        release(odd);
    }
}

/* Each round frees its types, so that later ones take their addresses. */
static void random_types(void)
{
    const MPI_Datatype elements[] = {MPI_CHAR,   MPI_SHORT,      MPI_FLOAT,    MPI_DOUBLE,
                                     MPI_DOUBLE, MPI_DOUBLE_INT, MPI_SHORT_INT};
    uint64_t state = seed;
    for (int round = 0; round < scaled(200); round++) {
        MPI_Datatype element = elements[random_below(&state, COUNT(elements))];
        struct mapped from = committed(random_type(&state, element, random_below(&state, 4)));
        struct mapped into = committed(random_type(&state, element, random_below(&state, 4)));
        transfer(from, into, random_below(&state, capped((size_t)16 << round % 15)), round, 0);
        release(from);
        release(into);
    }
}

/* What a transport keeps about a type goes when the type does. */
static void forgotten(void)
{
    enum { BLOCKS = 4000, ROUNDS = 40 };
    static int places[BLOCKS];
    for (int i = 1; i < BLOCKS; i++)
        places[i] = places[i - 1] + 2 + i % 3;
    struct buffer out = blank_buffer(4 * BLOCKS, 0), in = blank_buffer(4 * BLOCKS, 0);
    int grew = 0;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Datatype type;
        long before = mallinfo2().uordblks + mallinfo2().hblkhd;
        MPI_Type_create_indexed_block(BLOCKS, 1, places, MPI_CHAR, &type);
        MPI_Type_commit(&type);
        MPI_Sendrecv(out.data, 1, type, next, 0, in.data, 1, type, prev, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Type_free(&type);
        grew += (long)(mallinfo2().uordblks + mallinfo2().hblkhd) - before > 4 * BLOCKS;
    }
    CHECK(grew < ROUNDS / 2, "the heap grew with %d of %d types", grew, ROUNDS);
    discard(out);
    discard(in);
}

enum { USERS = 3 };
static struct mapped shared;
static pthread_barrier_t together;

static void *use_shared_types(void *tag)
{
    uint64_t state = seed;
    for (int round = 0; round < scaled(30); round++) {
        if (!tag)
            shared = committed(random_type(&state, MPI_FLOAT, 2));
        pthread_barrier_wait(&together);
        transfer(shared, shared, round % 4 ? 100 : 50000, round, (int)(intptr_t)tag);
        pthread_barrier_wait(&together);
        if (!tag)
            release(shared);
    }
    return NULL;
}

/* Several threads are the first to use a type. */
static void first_use(void)
{
    pthread_t users[USERS];
    pthread_barrier_init(&together, NULL, USERS);
    for (intptr_t tag = 0; tag < USERS; tag++)
        CHECK(!pthread_create(&users[tag], NULL, use_shared_types, (void *)tag), "no thread");
    for (int tag = 0; tag < USERS; tag++)
        pthread_join(users[tag], NULL);
    pthread_barrier_destroy(&together);
}

const struct test_case typemap_cases[] = {
    {"typemap.odd_strides", odd_strides, ALWAYS},
    {"typemap.random", random_types, ALWAYS},
    {"typemap.forgotten", forgotten, ALWAYS},
    {"typemap.first_use", first_use, THREADS},
    {0},
};
