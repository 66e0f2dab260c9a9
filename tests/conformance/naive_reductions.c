/* Reductions, with predefined operations and the program's own. */
#include "naive.h"

enum kind { SUM_DOUBLE, MAX_INT, XOR_WORD, LOCATE, ADD_SPARSE, COMPOSE, COMPOSE_SPARSE, KINDS };

struct pair {
    double value;
    int index;
};

/* An item has `extent` bytes. A sparse one has words at 4 and 12, and a dense one at 0 and 4. */
struct reduction {
    enum kind kind;
    MPI_Datatype type;
    MPI_Op op;
    size_t extent;
};

static const size_t extents[KINDS] = {8, 4, 4, sizeof(struct pair), 20, 8, 20};

/* Makes `right` the result of `left` and `right`. Two words are the map x -> a x + b. */
static void combine(enum kind kind, const void *left, void *right, int count)
{
    for (int i = 0; i < count; i++, left += extents[kind], right += extents[kind]) {
        const uint32_t *l = left;
        uint32_t *r = right;
        const struct pair *p = left;
        struct pair *q = right;
        int a = kind == COMPOSE ? 0 : 1, b = kind == COMPOSE ? 1 : 3;
        switch (kind) {
        case SUM_DOUBLE: *(double *)right += *(const double *)left; break;
        case MAX_INT: *r = (int32_t)*l > (int32_t)*r ? *l : *r; break;
        case XOR_WORD: *r ^= *l; break;
        case LOCATE:
            if (p->value > q->value || (p->value == q->value && p->index < q->index))
                q->value = p->value, q->index = p->index;
            break;
        case ADD_SPARSE: r[a] += l[a], r[b] += l[b]; break;
        default: r[b] = l[a] * r[b] + l[b], r[a] *= l[a];
        }
    }
}

#define USER_FUNCTION(name, kind)                                                                  \
    static void name(void *left, void *right, int *count, MPI_Datatype *type)                      \
    {                                                                                              \
        (void)type, combine(kind, left, right, *count);                                            \
    }
USER_FUNCTION(add_sparse, ADD_SPARSE)
USER_FUNCTION(compose, COMPOSE)
USER_FUNCTION(compose_sparse, COMPOSE_SPARSE)

static struct reduction pick_reduction(struct round *round)
{
    enum kind kind = random_below(&round->shared, KINDS);
    MPI_Datatype types[] = {MPI_DOUBLE, MPI_INT, MPI_UINT32_T, MPI_DOUBLE_INT}, inner;
    MPI_Op ops[] = {MPI_SUM, MPI_MAX, MPI_BXOR, MPI_MAXLOC};
    MPI_User_function *functions[] = {add_sparse, compose, compose_sparse};
    struct reduction it = {.kind = kind, .extent = extents[kind]};
    round->words = round->words * 4 / it.extent + (round->words % 2);
    if (kind < ADD_SPARSE)
        return it.type = types[kind], it.op = ops[kind], it;
    MPI_Type_create_indexed_block(2, 1, kind == COMPOSE ? (int[]){0, 1} : (int[]){1, 3}, MPI_UINT32_T,
                                  &inner);
    MPI_Type_create_resized(inner, 0, it.extent, &it.type);
    MPI_Type_commit(&it.type);
    MPI_Type_free(&inner);
    MPI_Op_create(functions[kind - ADD_SPARSE], kind == ADD_SPARSE, &it.op);
    return it;
}

static void drop_reduction(struct reduction it)
{
    if (it.kind >= ADD_SPARSE) {
        MPI_Type_free(&it.type);
        MPI_Op_free(&it.op);
    }
}

static size_t bytes_of(struct reduction it, int count)
{
    return (count + 1) * it.extent;
}

static void *blank_items(struct reduction it, int count)
{
    return memset(allocate(bytes_of(it, count)), BLANK, bytes_of(it, count));
}

/* The items of `from`, from `first` on. Sums of the doubles are exact. */
static void *items(const struct round *round, struct reduction it, int from, int first, int count)
{
    void *all = blank_items(it, count), *item = all;
    uint64_t key = key_of(from, round->key);
    for (int i = first; i < first + count; i++, item += it.extent) {
        uint32_t word = (uint32_t)((key + i) * 0x9e3779b97f4a7c15 >> 32), *words = item;
        switch (it.kind) {
        case SUM_DOUBLE: *(double *)item = word; break;
        case LOCATE: *(double *)item = word % 5, ((struct pair *)item)->index = from; break;
        case MAX_INT: case XOR_WORD: words[0] = word; break;
        case COMPOSE: words[0] = word | 1, words[1] = word >> 3; break;
        default: words[1] = word | 1, words[3] = word >> 3;
        }
    }
    return all;
}

static void *result(const struct round *round, struct reduction it, int first, int count)
{
    void *all = items(round, it, round->ranks - 1, first, count);
    for (int from = round->ranks - 2; from >= 0; from--) {
        void *left = items(round, it, from, first, count);
        combine(it.kind, left, all, count);
        free(left);
    }
    return all;
}

struct pending begin_barrier(struct round round, enum manner manner)
{
    struct pending it = {.name = "barrier", .request = MPI_REQUEST_NULL};
    if (manner == BLOCKING)
        MPI_Barrier(round.comm);
    else if (manner == IMMEDIATE)
        MPI_Ibarrier(round.comm, &it.request);
    else
        MPI_Barrier_init(round.comm, MPI_INFO_NULL, &it.request);
    return it;
}

/* The operation and the datatype are freed at once, as MPI allows. Open MPI's own persistent
 * collectives do not keep them, so those that it may take have a predefined operation. */
struct pending begin_allreduce(struct round round, enum manner manner)
{
    struct reduction how = pick_reduction(&round);
    while (manner == PERSISTENT && (how.kind > ADD_SPARSE || round.words == 0))
        drop_reduction(how), round.words += 3, how = pick_reduction(&round);
    int count = round.words;
    struct pending it = {"allreduce", MPI_REQUEST_NULL, .bytes = bytes_of(how, count)};
    it.input = items(&round, how, round.rank, 0, count), it.wanted = result(&round, how, 0, count);
    it.fresh = round.in_place ? items(&round, how, round.rank, 0, count) : blank_items(how, count);
    it.got = memcpy(allocate(it.bytes), it.fresh, it.bytes);
    void *from = round.in_place ? MPI_IN_PLACE : it.input;
    if (manner == BLOCKING)
        MPI_Allreduce(from, it.got, count, how.type, how.op, round.comm);
    else if (manner == IMMEDIATE)
        MPI_Iallreduce(from, it.got, count, how.type, how.op, round.comm, &it.request);
    else
        MPI_Allreduce_init(from, it.got, count, how.type, how.op, round.comm, MPI_INFO_NULL,
                           &it.request);
    drop_reduction(how);
    return it;
}

void check_pending(struct pending *it, bool last_time)
{
    MPI_Wait(&it->request, MPI_STATUS_IGNORE);
    if (it->bytes > 0) {
        CHECK(!memcmp(it->got, it->wanted, it->bytes), "%s of %zu bytes", it->name, it->bytes);
        memcpy(it->got, it->fresh, it->bytes);
    }
    if (!last_time)
        return;
    if (it->request != MPI_REQUEST_NULL)
        MPI_Request_free(&it->request);
    free(it->got), free(it->wanted), free(it->input), free(it->fresh);
}

static void compare(const char *name, void *got, void *wanted, size_t bytes, struct reduction how)
{
    CHECK(!memcmp(got, wanted, bytes), "%s of %zu bytes, of kind %d", name, bytes, how.kind);
    free(wanted);
}

void try_reduce(struct round round)
{
    struct reduction how = pick_reduction(&round);
    int count = round.words;
    bool gets = round.rank == round.root, in_place = gets && round.in_place;
    void *own = items(&round, how, round.rank, 0, count), *got = blank_items(how, count);
    MPI_Reduce(in_place ? MPI_IN_PLACE : own, in_place ? own : gets ? got : NULL, count, how.type,
               how.op, round.root, round.comm);
    if (gets)
        compare("reduce", in_place ? own : got, result(&round, how, 0, count), bytes_of(how, count), how);
    free(own), free(got);
    drop_reduction(how);
}

void try_reduce_scatter(struct round round)
{
    struct reduction how = pick_reduction(&round);
    bool varied = random_below(&round.shared, 2);
    int *counts = allocate(round.ranks * sizeof *counts), first = 0, total = 0;
    for (int i = 0; i < round.ranks; total += counts[i++]) {
        counts[i] = (round.words / round.ranks + 1) * (varied ? i % 3 : 1);
        first += i < round.rank ? counts[i] : 0;
    }
    int count = counts[round.rank];
    void *own = items(&round, how, round.rank, 0, total), *got = blank_items(how, count);
    void *from = round.in_place ? MPI_IN_PLACE : own, *to = round.in_place ? own : got;
    if (varied)
        MPI_Reduce_scatter(from, to, counts, how.type, how.op, round.comm);
    else
        MPI_Reduce_scatter_block(from, to, count, how.type, how.op, round.comm);
    compare("reduce_scatter", to, result(&round, how, first, count),
            bytes_of(how, count - round.in_place), how);
    free(own), free(got), free(counts);
    drop_reduction(how);
}
