/* One-sided operations: every flavour of window under every kind of synchronisation. */
#include "conformance.h"

enum flavour { CREATE, ALLOCATE, DYNAMIC, SHARED };
enum sync { FENCE, PSCW, LOCK, LOCK_ALL, REQUESTS, SYNCS };
enum { GAP = 13 }; /* untouched bytes between transfers, which also misalign them */

struct window {
    enum flavour flavour;
    MPI_Win win;
    MPI_Comm comm;
    int rank, ranks, next, prev;
    size_t length;
    unsigned char *memory;
    MPI_Aint *starts; /* each rank's displacement of its first byte */
};

static size_t offset_of(int step)
{
    return step ? offset_of(step - 1) + ladder(step - 1) + GAP : GAP;
}

static struct window open_window(enum flavour flavour, MPI_Info info)
{
    struct window w = {.flavour = flavour, .length = (offset_of(LADDER_STEPS) + 4095) / 8 * 8};
    MPI_Aint start = 0;
    if (flavour == SHARED)
        MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &w.comm);
    else
        MPI_Comm_dup(WORLD, &w.comm);
    MPI_Comm_rank(w.comm, &w.rank);
    MPI_Comm_size(w.comm, &w.ranks);
    w.next = (w.rank + 1) % w.ranks;
    w.prev = (w.rank + w.ranks - 1) % w.ranks;
    switch (flavour) {
    case CREATE:
        w.memory = allocate(w.length);
        MPI_Win_create(w.memory, w.length, 1, info, w.comm, &w.win);
        break;
    case ALLOCATE:
        MPI_Win_allocate(w.length, 1, info, w.comm, &w.memory, &w.win);
        break;
    case DYNAMIC:
        w.memory = allocate(w.length);
        MPI_Win_create_dynamic(info, w.comm, &w.win);
        MPI_Win_attach(w.win, w.memory, w.length);
        MPI_Get_address(w.memory, &start);
        break;
    case SHARED:
        MPI_Win_allocate_shared(w.length, 1, info, w.comm, &w.memory, &w.win);
    }
    w.starts = allocate(w.ranks * sizeof start);
    MPI_Allgather(&start, 1, MPI_AINT, w.starts, 1, MPI_AINT, w.comm);
    return w;
}

static void close_window(struct window *w)
{
    MPI_Barrier(w->comm);
    if (w->flavour == DYNAMIC)
        MPI_Win_detach(w->win, w->memory);
    MPI_Win_free(&w->win);
    if (w->flavour == CREATE || w->flavour == DYNAMIC)
        free(w->memory);
    MPI_Comm_free(&w->comm);
    free(w->starts);
}

/* Brackets this rank's loads and stores on its own part, with nobody else at work. */
static void begin_local(struct window *w)
{
    MPI_Barrier(w->comm);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w->rank, 0, w->win);
}

static void end_local(struct window *w)
{
    MPI_Win_unlock(w->rank, w->win);
    MPI_Barrier(w->comm);
}

static void reset(struct window *w, int byte)
{
    begin_local(w);
    memset(w->memory, byte, w->length);
    end_local(w);
}

static MPI_Group group_of(struct window *w, int member)
{
    MPI_Group all, one;
    MPI_Comm_group(w->comm, &all);
    MPI_Group_incl(all, 1, &member, &one);
    MPI_Group_free(&all);
    return one;
}

static void begin_epoch(struct window *w, enum sync sync)
{
    if (sync == FENCE) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, w->win);
    } else if (sync == PSCW) {
        MPI_Group origin = group_of(w, w->prev), target = group_of(w, w->next);
        MPI_Win_post(origin, 0, w->win);
        MPI_Win_start(target, 0, w->win);
        MPI_Group_free(&origin);
        MPI_Group_free(&target);
    } else if (sync == LOCK) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, w->next, 0, w->win);
    } else {
        MPI_Win_lock_all(0, w->win);
    }
}

static void end_epoch(struct window *w, enum sync sync)
{
    if (sync == FENCE) {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win);
    } else if (sync == PSCW) {
        MPI_Win_complete(w->win);
        MPI_Win_wait(w->win);
    } else if (sync == LOCK) {
        MPI_Win_unlock(w->next, w->win);
    } else {
        MPI_Win_flush(w->next, w->win);
        MPI_Win_unlock_all(w->win);
    }
}

/* Moves every length of the ladder to or from the next rank, in one epoch. */
static void move(struct window *w, enum sync sync, struct buffer *buffers, bool put)
{
    MPI_Request requests[LADDER_STEPS];
    begin_epoch(w, sync);
    for (int i = 0; i < LADDER_STEPS; i++) {
        void *data = buffers[i].data;
        int n = buffers[i].length;
        MPI_Aint at = w->starts[w->next] + offset_of(i);
        requests[i] = MPI_REQUEST_NULL;
        if (sync == REQUESTS && put)
            MPI_Rput(data, n, MPI_BYTE, w->next, at, n, MPI_BYTE, w->win, &requests[i]);
        else if (sync == REQUESTS)
            MPI_Rget(data, n, MPI_BYTE, w->next, at, n, MPI_BYTE, w->win, &requests[i]);
        else if (put)
            MPI_Put(data, n, MPI_BYTE, w->next, at, n, MPI_BYTE, w->win);
        else
            MPI_Get(data, n, MPI_BYTE, w->next, at, n, MPI_BYTE, w->win);
    }
    MPI_Waitall(LADDER_STEPS, requests, MPI_STATUSES_IGNORE);
    end_epoch(w, sync);
}

static void put_then_get(struct window *w, enum sync sync)
{
    struct buffer buffers[LADDER_STEPS];
    reset(w, BLANK);
    for (int i = 0; i < LADDER_STEPS; i++)
        buffers[i] = filled_buffer(ladder(i), i, key_of(w->rank, sync) + i);
    move(w, sync, buffers, true);

    begin_local(w);
    for (int i = 0; i < LADDER_STEPS; i++) {
        unsigned char *at = w->memory + offset_of(i);
        CHECK(first_difference(at, ladder(i), key_of(w->prev, sync) + i) == ladder(i),
              "a put of %zu bytes differs, synchronisation %d", ladder(i), sync);
        CHECK(at[-1] == BLANK && at[ladder(i)] == BLANK, "a put of %zu bytes overran", ladder(i));
        fill(at, ladder(i), key_of(w->rank, SYNCS + sync) + i);
        discard(buffers[i]);
        buffers[i] = blank_buffer(ladder(i), 3 * i);
    }
    end_local(w);

    move(w, sync, buffers, false);
    for (int i = 0; i < LADDER_STEPS; i++)
        CONSUME(buffers[i], ladder(i), key_of(w->next, SYNCS + sync) + i);
}

/* Every rank adds to the same array; then a strided put and get beside it. */
static void accumulate_and_stride(struct window *w)
{
    enum { INTS = 48 };
    int values[INTS], back[INTS], *mine = (int *)w->memory;
    MPI_Aint beside = w->starts[w->next] + sizeof values;
    MPI_Datatype even;
    MPI_Type_vector(INTS, 1, 2, MPI_INT, &even);
    MPI_Type_commit(&even);
    for (int i = 0; i < INTS; i++)
        values[i] = (w->rank + 1) * (i + 1);
    reset(w, 0);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, w->win);
    MPI_Accumulate(values, INTS, MPI_INT, 0, w->starts[0], INTS, MPI_INT, MPI_SUM, w->win);
    MPI_Put(values, INTS, MPI_INT, w->next, beside, 1, even, w->win);
    MPI_Win_fence(0, w->win);
    MPI_Get(back, INTS, MPI_INT, w->next, beside, 1, even, w->win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, w->win);
    for (int i = 0; i < INTS; i++) {
        CHECK(w->rank || mine[i] == (i + 1) * w->ranks * (w->ranks + 1) / 2, "sum %d is wrong", i);
        CHECK(mine[INTS + 2 * i] == (w->prev + 1) * (i + 1) && !mine[INTS + 2 * i + 1], "put %d", i);
        CHECK(back[i] == values[i], "int %d of a strided get is wrong", i);
    }
    MPI_Type_free(&even);
}

/* All ranks draw tickets from one counter, by addition or by compare-and-swap. Each ticket has to
 * be drawn once. The values are stored in `type`'s width at the start of an int64_t. */
static void draw_tickets(struct window *w, MPI_Datatype type, bool swap)
{
    int each = 2 + scaled(20), total = each * w->ranks, owner = w->ranks - 1;
    int *drawn = allocate(total * sizeof *drawn);
    union { int32_t narrow; int64_t wide; } want, old, seen;
    bool wide = type == MPI_INT64_T;
    reset(w, 0);
    MPI_Win_lock_all(0, w->win);
    for (int64_t got = 0, guess = 0; got < each;) {
        if (wide)
            old.wide = guess, want.wide = swap ? guess + 1 : 1;
        else
            old.narrow = (int32_t)guess, want.narrow = swap ? (int32_t)guess + 1 : 1;
        if (swap)
            MPI_Compare_and_swap(&want, &old, &seen, type, owner, w->starts[owner], w->win);
        else
            MPI_Fetch_and_op(&want, &seen, type, owner, w->starts[owner], MPI_SUM, w->win);
        MPI_Win_flush(owner, w->win);
        int64_t ticket = wide ? seen.wide : seen.narrow;
        CHECK(ticket >= 0 && ticket < total, "drew ticket %ld of %d", (long)ticket, total);
        bool won = !swap || ticket == guess;
        drawn[ticket] += won;
        got += won;
        guess = ticket + won;
    }
    MPI_Win_unlock_all(w->win);
    MPI_Allreduce(MPI_IN_PLACE, drawn, total, MPI_INT, MPI_SUM, w->comm);
    for (int i = 0; i < total; i++)
        CHECK(drawn[i] == 1, "ticket %d was drawn %d times (swap=%d wide=%d)", i, drawn[i], swap, wide);
    free(drawn);
}

static void atomics(struct window *w)
{
    for (int i = 0; i < 4; i++)
        draw_tickets(w, i & 1 ? MPI_INT32_T : MPI_INT64_T, i & 2);
}

/* An exclusive lock protects a get and a put. */
static void mutual_exclusion(struct window *w)
{
    int each = 1 + scaled(10);
    reset(w, 0);
    for (int i = 0; i < each; i++) {
        long value;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w->win);
        MPI_Get(&value, 1, MPI_LONG, 0, w->starts[0], 1, MPI_LONG, w->win);
        MPI_Win_flush(0, w->win);
        value++;
        MPI_Put(&value, 1, MPI_LONG, 0, w->starts[0], 1, MPI_LONG, w->win);
        MPI_Win_unlock(0, w->win);
    }
    begin_local(w);
    long count = *(long *)w->memory;
    CHECK(w->rank || count == each * w->ranks, "counted %ld of %d", count, each * w->ranks);
    end_local(w);
}

static void exercise(enum flavour flavour)
{
    struct window w = open_window(flavour, MPI_INFO_NULL);
    for (enum sync sync = 0; sync < SYNCS; sync++)
        put_then_get(&w, sync);
    accumulate_and_stride(&w);
    atomics(&w);
    mutual_exclusion(&w);
    close_window(&w);
}

static void created(void)
{
    exercise(CREATE);
}

static void allocated(void)
{
    exercise(ALLOCATE);
}

static void dynamic(void)
{
    exercise(DYNAMIC);
}

static void shared(void)
{
    exercise(SHARED);
}

/* With this hint osc/rdma hands single values to the BTL's atomics. */
static void transport_atomics(void)
{
    static const struct { MPI_Op op; int64_t operand, result; } steps[] = {
        {MPI_REPLACE, 0x70f0, 0x70f0}, {MPI_BOR, 0x0f00, 0x7ff0}, {MPI_BAND, 0x3c3c, 0x3c30},
        {MPI_BXOR, 0x00ff, 0x3ccf},    {MPI_MIN, -5, -5},         {MPI_MAX, 9, 9},
        {MPI_SUM, -10, -1},            {MPI_NO_OP, 0, -1},
    };
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    struct window w = open_window(CREATE, info);
    MPI_Info_free(&info);
    atomics(&w);

    reset(&w, 0);
    MPI_Win_lock_all(0, w.win);
    for (int i = 0; i < COUNT(steps); i++) {
        int64_t wide, before = i ? steps[i - 1].result : 0;
        int32_t narrow, operand = (int32_t)steps[i].operand;
        MPI_Fetch_and_op(&steps[i].operand, &wide, MPI_INT64_T, w.next, 0, steps[i].op, w.win);
        MPI_Fetch_and_op(&operand, &narrow, MPI_INT32_T, w.next, 12, steps[i].op, w.win);
        MPI_Win_flush(w.next, w.win);
        CHECK(wide == before && narrow == before, "step %d fetched %ld and %d", i, (long)wide, narrow);
    }
    MPI_Win_unlock_all(w.win);
    begin_local(&w);
    int32_t *words = (int32_t *)w.memory;
    CHECK(!words[2] && !words[4], "a 32-bit atomic changed its neighbour");
    end_local(&w);
    close_window(&w);
}

const struct test_case window_cases[] = {
    {"windows.create", created, ALWAYS},
    {"windows.allocate", allocated, ALWAYS},
    {"windows.dynamic", dynamic, ALWAYS},
    {"windows.shared", shared, ALWAYS},
    {"windows.transport_atomics", transport_atomics, ALWAYS},
    {0},
};
