/* Derived datatypes, with each layout sent into each other layout. */
#include "conformance.h"

/* Every layout holds a given number of 12-byte units, three ints each. */
enum { UNIT = 3 * sizeof(int) };
enum layout { PLAIN, OFFSET, STRIDED, BACKWARDS, HALVES, RECORDS, LAYOUTS };

struct typed {
    MPI_Datatype type;
    int count;
    struct buffer buffer;
};

static MPI_Datatype record_type(void)
{
    MPI_Datatype fields, record;
    MPI_Type_create_struct(2, (int[]){1, 2}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){MPI_INT, MPI_INT},
                           &fields);
    MPI_Type_create_resized(fields, 0, 20, &record);
    MPI_Type_free(&fields);
    return record;
}

static struct typed make(enum layout layout, int units)
{
    struct typed made = {.count = 1, .buffer = blank_buffer(24 * (size_t)units + 64, 4 * layout)};
    int ints = 3 * units, *places = allocate(units * sizeof *places);
    switch (layout) {
    case PLAIN:
        MPI_Type_contiguous(3, MPI_INT, &made.type);
        made.count = units;
        break;
    case OFFSET: /* contiguous, but not starting at the buffer's address */
        MPI_Type_create_hindexed(1, &ints, (MPI_Aint[]){40}, MPI_INT, &made.type);
        break;
    case STRIDED:
        MPI_Type_vector(units, 3, 5, MPI_INT, &made.type);
        break;
    case BACKWARDS:
        for (int i = 0; i < units; i++)
            places[i] = 4 * (units - 1 - i);
        MPI_Type_create_indexed_block(units, 3, places, MPI_INT, &made.type);
        break;
    case HALVES:
        MPI_Type_indexed(2, (int[]){ints / 2, ints - ints / 2}, (int[]){ints, 0}, MPI_INT, &made.type);
        break;
    default:
        made.type = record_type();
        made.count = units;
    }
    MPI_Type_commit(&made.type);
    free(places);
    return made;
}

/* Spreads the bytes of `key` over the layout with no transport involved. */
static struct typed make_filled(enum layout layout, int units, uint64_t key)
{
    struct typed made = make(layout, units);
    struct buffer packed = filled_buffer(units * UNIT, 0, key);
    int position = 0;
    MPI_Unpack(packed.data, packed.length, &position, made.buffer.data, made.count, made.type, WORLD);
    discard(packed);
    return made;
}

static void release(struct typed typed)
{
    MPI_Type_free(&typed.type);
    discard(typed.buffer);
}

static void transfer(enum layout from, enum layout into, int units, bool expected)
{
    struct typed out = make_filled(from, units, key_of(rank, units + from));
    struct typed in = make(into, units), wanted = make_filled(into, units, key_of(prev, units + from));
    MPI_Request request;
    if (expected) {
        MPI_Irecv(in.buffer.data, in.count, in.type, prev, 0, WORLD, &request);
        MPI_Send(out.buffer.data, out.count, out.type, next, 0, WORLD);
    } else {
        MPI_Isend(out.buffer.data, out.count, out.type, next, 0, WORLD, &request);
        MPI_Probe(prev, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Recv(in.buffer.data, in.count, in.type, prev, 0, WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(in.buffer.data, wanted.buffer.data, in.buffer.length),
          "%d units sent from layout %d into layout %d differ, or the gaps do", units, from, into);
    release(out);
    release(in);
    release(wanted);
}

static void layouts(void)
{
    int number = 0, stride = LAYOUTS / scaled(LAYOUTS) | 1;
    for (int step = 1; step < LADDER_STEPS; step++)
        for (int from = 0; from < LAYOUTS; from++)
            for (int into = 0; into < LAYOUTS; into++)
                if (number++ % stride == 0)
                    transfer(from, into, (int)(ladder(step) / UNIT) + 1, (step + from + into) % 2);
}

/* A message that ends in the middle of the receiver's datatype. */
static void partial(void)
{
    for (int step = 1; step < LADDER_STEPS; step++) {
        int units = (int)(ladder(step) / UNIT) + 1, ints = 3 * units - 2, elements, position = 0;
        struct buffer out = filled_buffer(ints * sizeof(int), 0, key_of(rank, step));
        struct buffer packed = blank_buffer(units * UNIT, 0);
        struct typed in = make(STRIDED, units);
        MPI_Status status;
        MPI_Sendrecv(out.data, ints, MPI_INT, next, 0, in.buffer.data, in.count, in.type, prev, 0,
                     WORLD, &status);
        MPI_Get_elements(&status, in.type, &elements);
        CHECK(elements == ints, "received %d ints of %d", elements, ints);
        MPI_Pack(in.buffer.data, in.count, in.type, packed.data, packed.length, &position, WORLD);
        CONSUME(packed, ints * sizeof(int), key_of(prev, step));
        release(in);
        discard(out);
    }
}

/* At least `length` bytes in evenly spaced blocks of a random size, forwards or backwards: as one
 * vector, as many items of one block, or as two vectors. */
static struct typed spaced(uint64_t *state, int length)
{
    static const int sizes[] = {1, 3, 4, 8, 16, 24, 64, 100, 5000};
    int size = sizes[random_below(state, COUNT(sizes))], form = random_below(state, 3);
    int blocks = 2 * (length / size / 2 + 1), stride = size + 1 + random_below(state, 2 * size);
    struct typed made = {.count = (int[]){1, blocks, 2}[form]};
    made.buffer = blank_buffer((size_t)blocks * stride + 8, random_below(state, 8));
    MPI_Aint first = 8;
    if (random_below(state, 2))
        first += (MPI_Aint)(blocks - 1) * stride, stride = -stride;
    MPI_Datatype vector, placed;
    MPI_Type_create_hvector(blocks / made.count, size, stride, MPI_BYTE, &vector);
    MPI_Type_create_hindexed(1, (int[]){1}, &first, vector, &placed);
    MPI_Type_create_resized(placed, 0, (MPI_Aint)blocks / made.count * stride, &made.type);
    MPI_Type_commit(&made.type);
    MPI_Type_free(&vector);
    MPI_Type_free(&placed);
    return made;
}

static int size_of(struct typed typed)
{
    int size;
    MPI_Type_size(typed.type, &size);
    return size * typed.count;
}

/* Sent between unlike spacings, so that pieces and the message end within blocks. MPI_Pack and
 * MPI_Unpack say what is right. */
static void vectors(void)
{
    uint64_t state = seed;
    for (int round = 0; round < scaled(150); round++) {
        int length = random_below(&state, capped((size_t)16 << round % 15)), position = 0;
        struct typed out = spaced(&state, length);
        length = size_of(out);
        uint64_t same = state;
        struct typed in = spaced(&state, length), wanted = spaced(&same, length);
        struct buffer packed = blank_buffer(size_of(in), 0);
        fill(out.buffer.data, out.buffer.length, round);
        MPI_Pack(out.buffer.data, out.count, out.type, packed.data, length, &position, WORLD);
        position = 0;
        MPI_Unpack(packed.data, packed.length, &position, wanted.buffer.data, in.count, in.type,
                   WORLD);
        MPI_Request request;
        if (round % 2) {
            MPI_Irecv(in.buffer.data, in.count, in.type, prev, 0, WORLD, &request);
            MPI_Type_free(&in.type);
            MPI_Send(out.buffer.data, out.count, out.type, next, 0, WORLD);
        } else {
            MPI_Isend(out.buffer.data, out.count, out.type, next, 0, WORLD, &request);
            MPI_Recv(in.buffer.data, in.count, in.type, prev, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Type_free(&in.type);
        }
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(!memcmp(in.buffer.data, wanted.buffer.data, in.buffer.length),
              "round %d, of %d bytes, differs, or its gaps do", round, length);
        release(out);
        release(wanted);
        discard(in.buffer);
        discard(packed);
    }
}

/* Absolute addresses from MPI_BOTTOM, in types that are freed while in use. */
static void bottom(void)
{
    for (int step = 0; step < LADDER_STEPS; step++) {
        struct buffer out = filled_buffer(ladder(step), 1, key_of(rank, step));
        struct buffer in = blank_buffer(ladder(step), 2);
        MPI_Datatype types[2];
        MPI_Request requests[2];
        for (int i = 0; i < 2; i++) {
            MPI_Aint address;
            MPI_Get_address(i ? in.data : out.data, &address);
            MPI_Type_create_hindexed(1, &in.length, &address, MPI_BYTE, &types[i]);
            MPI_Type_commit(&types[i]);
        }
        MPI_Isend(MPI_BOTTOM, 1, types[0], next, 0, WORLD, &requests[0]);
        MPI_Irecv(MPI_BOTTOM, 1, types[1], prev, 0, WORLD, &requests[1]);
        MPI_Type_free(&types[0]);
        MPI_Type_free(&types[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CONSUME(in, ladder(step), key_of(prev, step));
        discard(out);
    }
}

const struct test_case datatype_cases[] = {
    {"datatypes.layouts", layouts, ALWAYS},
    {"datatypes.partial", partial, ALWAYS},
    {"datatypes.vectors", vectors, ALWAYS},
    {"datatypes.bottom", bottom, ALWAYS},
    {0},
};
