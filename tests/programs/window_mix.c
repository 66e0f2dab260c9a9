/* A seeded mix of one-sided operations from all ranks, some of them asleep, against a sequential
 * model. Arguments: the seed, the epochs for each flavour, and optionally "threads".
 *
 * A rank's window has a zone that all add to, and two zones for each actor: one for its accumulates,
 * which are ordered, and one for a put or a get between synchronisations. An actor is a rank or a
 * thread. It keeps the model of its own zones, and of what it has added. */
#include "program.h"

#include <pthread.h>

enum { ZONE = 50000, MOST = ZONE / 2 - 8, STEPS = 12, THREADS = 3 };
enum flavour { CREATE, ALLOCATE, DYNAMIC, SHARED };
enum kind { PUT, GET, ADD_COMMON, SUM, MAX, REPLACE, KEEP, SWAP, FETCH_ADD, KINDS };

static MPI_Win win;
static MPI_Aint *starts;
static int threads = 1, actors;

struct actor {
    int id;
    unsigned short seed[3];
    uint32_t *model; /* three zones for each target */
    bool passive;
};

/* Where `count` words lie in a zone. */
struct spread {
    MPI_Datatype type;
    int count, first, block, stride;
};

struct step {
    uint32_t operand[ZONE], result[ZONE], wanted[ZONE];
    int target, span;
    MPI_Request request;
};

static int below(unsigned short *seed, int limit)
{
    return nrand48(seed) % limit;
}

static int place(struct spread s, int index)
{
    return s.first + index / s.block * s.stride + index % s.block;
}

static struct spread spread(unsigned short *seed, int count, bool plain)
{
    struct spread s = {MPI_UINT32_T, count, below(seed, 8), count, count};
    if (plain || below(seed, 2))
        return s;
    s.block = count % 3 ? 1 : 3, s.stride = s.block + 1, s.count = 1;
    MPI_Type_vector(count / s.block, s.block, s.stride, MPI_UINT32_T, &s.type);
    MPI_Type_commit(&s.type);
    return s;
}

static void call(enum kind kind, bool fetches, struct step *s, MPI_Aint at, struct spread from,
                 struct spread to, struct spread there, bool request)
{
#define FROM s->operand + from.first, from.count, from.type
#define TO s->result + to.first, to.count, to.type
#define THERE s->target, at, there.count, there.type
#define EITHER(plain, with_request, ...) \
    (request ? with_request(__VA_ARGS__, win, &s->request) : plain(__VA_ARGS__, win))
    MPI_Op op = kind == MAX ? MPI_MAX : kind == REPLACE ? MPI_REPLACE : kind == KEEP ? MPI_NO_OP : MPI_SUM;
    uint32_t *operand = s->operand + from.first, *result = s->result + to.first;
    if (kind == PUT)
        EITHER(MPI_Put, MPI_Rput, FROM, THERE);
    else if (kind == GET)
        EITHER(MPI_Get, MPI_Rget, TO, THERE);
    else if (kind == SWAP)
        MPI_Compare_and_swap(operand, operand + 1, result, MPI_UINT32_T, s->target, at, win);
    else if (kind == FETCH_ADD)
        MPI_Fetch_and_op(operand, result, MPI_UINT32_T, s->target, at, op, win);
    else if (fetches)
        EITHER(MPI_Get_accumulate, MPI_Rget_accumulate, FROM, TO, THERE, op);
    else
        EITHER(MPI_Accumulate, MPI_Raccumulate, FROM, THERE, op);
}

static void operate(struct actor *a, struct step *s, bool *used)
{
    enum kind kind = below(a->seed, KINDS + 4) % (KINDS + 2) % KINDS;
    if (kind <= GET && used[s->target])
        kind = SUM;
    used[s->target] |= kind <= GET;
    int zone = kind <= GET ? 2 : kind != ADD_COMMON;
    bool fetches = kind == GET || kind >= KEEP || (kind >= SUM && below(a->seed, 2));
    int count = kind >= SWAP ? 1 : 1 + below(a->seed, (int[]){2, 30, 1500, MOST}[below(a->seed, 4)]);
    struct spread from = spread(a->seed, count, kind >= SWAP), to = spread(a->seed, count, kind >= SWAP),
                  there = spread(a->seed, count, kind >= SWAP);
    uint32_t *model = a->model + (3 * s->target + zone) * ZONE;
    s->span = 2 * count + 10, s->request = MPI_REQUEST_NULL;
    for (int i = 0; i < s->span; i++)
        s->operand[i] = nrand48(a->seed), s->result[i] = s->wanted[i] = i;
    if (kind == SWAP && below(a->seed, 2))
        s->operand[from.first + 1] = model[there.first];
    for (int i = 0; i < count; i++) {
        uint32_t *word = model + place(there, i), *new = s->operand + place(from, i);
        if (fetches)
            s->wanted[place(to, i)] = *word;
        if (kind == PUT || kind == REPLACE || (kind == MAX && *new > *word) || (kind == SWAP && new[1] == *word))
            *word = *new;
        else if (kind == ADD_COMMON || kind == SUM || kind == FETCH_ADD)
            *word += *new;
    }
    MPI_Aint at = starts[s->target] + 4 * ((zone ? 2 * a->id + zone : 0) * ZONE + there.first);
    call(kind, fetches, s, at, from, to, there, a->passive && !below(a->seed, 3));
    for (struct spread **it = (struct spread *[]){&from, &to, &there, NULL}; *it; it++)
        if ((*it)->type != MPI_UINT32_T)
            MPI_Type_free(&(*it)->type);
}

/* The step is complete here, so its operand is the program's again. */
static void verify(struct step *s)
{
    MPI_Wait(&s->request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(s->result, s->wanted, 4 * s->span), "a result from rank %d is wrong", s->target);
    memset(s->operand, 0xee, 4 * s->span);
}

static void stir(struct actor *a, struct step *steps, bool exclusive)
{
    bool used[ranks];
    memset(used, 0, sizeof used);
    for (struct step *s = steps; s < steps + STEPS; s++) {
        s->target = below(a->seed, ranks);
        if (exclusive)
            MPI_Win_lock(below(a->seed, 3) ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, s->target, 0, win);
        operate(a, s, used);
        int choice = below(a->seed, 12);
        if (choice == 0)
            usleep(3000);
        if (exclusive)
            MPI_Win_unlock(s->target, win), used[s->target] = false;
        else if (a->passive && choice == 1)
            MPI_Win_flush(s->target, win), used[s->target] = false;
        else if (a->passive && choice == 2)
            MPI_Win_flush_all(win), memset(used, 0, sizeof used);
        else if (a->passive && choice == 3)
            MPI_Win_flush_local(s->target, win);
        else if (a->passive && choice == 4)
            MPI_Win_flush_local_all(win);
        else if (s->request == MPI_REQUEST_NULL || choice > 8)
            continue;
        verify(s);
    }
}

static struct actor cast[THREADS];
static struct step steps[THREADS][STEPS];

static void *stir_in_thread(void *index)
{
    stir(&cast[(intptr_t)index], steps[(intptr_t)index], false);
    return NULL;
}

static void stir_all(bool passive)
{
    pthread_t others[THREADS];
    for (intptr_t i = threads - 1; i >= 0; i--) {
        cast[i].passive = passive;
        CHECK(i ? !pthread_create(&others[i], NULL, stir_in_thread, (void *)i) : !stir_in_thread(0), "no thread");
    }
    for (int i = 1; i < threads; i++)
        pthread_join(others[i], NULL);
}

static void epoch(int kind, MPI_Group everyone)
{
    if (kind == 0) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE, win), stir_all(false), MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    } else if (kind == 1) {
        MPI_Win_post(everyone, 0, win), MPI_Win_start(everyone, 0, win);
        stir_all(false);
        MPI_Win_complete(win), MPI_Win_wait(win);
    } else if (kind == 2) {
        MPI_Win_lock_all(0, win), stir_all(true), MPI_Win_unlock_all(win);
    } else {
        cast[0].passive = true;
        stir(&cast[0], steps[0], true);
    }
    for (int i = 0; i < threads * STEPS; i++)
        verify(&steps[i / STEPS][i % STEPS]);
}

static void compare(MPI_Comm comm, const uint32_t *memory)
{
    uint32_t *theirs = malloc(4 * 3 * ZONE * ranks), *common = calloc(ZONE, 4);
    for (int thread = 0; thread < threads; thread++) {
        MPI_Alltoall(cast[thread].model, 3 * ZONE, MPI_UINT32_T, theirs, 3 * ZONE, MPI_UINT32_T, comm);
        MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, win);
        for (int origin = 0; origin < ranks; origin++) {
            const uint32_t *model = theirs + 3 * ZONE * origin;
            CHECK(!memcmp(model + ZONE, memory + (1 + 2 * (origin * threads + thread)) * ZONE, 8 * ZONE),
                  "the zones of rank %d differ from its model", origin);
            for (int i = 0; i < ZONE; i++)
                common[i] += model[i];
        }
        CHECK(thread < threads - 1 || !memcmp(common, memory, 4 * ZONE), "the common zone lost a sum");
        MPI_Win_unlock(rank, win);
    }
    free(theirs), free(common);
}

static void exercise(enum flavour flavour, int seed, int epochs)
{
    MPI_Comm comm;
    MPI_Group everyone;
    if (flavour == SHARED)
        MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm);
    else
        MPI_Comm_split(WORLD, 0, rank * 5 % 7, &comm);
    learn_place(comm);
    MPI_Comm_group(comm, &everyone);
    actors = ranks * threads;
    MPI_Aint size = 4 * ZONE * (1 + 2 * actors), start = 0;
    uint32_t *own = malloc(size), *memory = own;
    if (flavour == CREATE)
        MPI_Win_create(own, size, 1, MPI_INFO_NULL, comm, &win);
    else if (flavour == DYNAMIC)
        MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &win), MPI_Win_attach(win, own, size), MPI_Get_address(own, &start);
    else
        (flavour == SHARED ? MPI_Win_allocate_shared : MPI_Win_allocate)(size, 1, MPI_INFO_NULL, comm, &memory, &win);
    memset(memory, 0, size);
    starts = malloc(ranks * sizeof start);
    MPI_Allgather(&start, 1, MPI_AINT, starts, 1, MPI_AINT, comm);
    for (int i = 0; i < threads; i++)
        cast[i] = (struct actor){rank * threads + i, {seed, rank, 4 * i + flavour}, calloc(3 * ZONE * ranks, 4), false};
    for (int i = 0; i < epochs; i++) {
        epoch((i + seed) % 4, everyone);
        MPI_Barrier(comm);
    }
    compare(comm, memory);
    MPI_Win_free(&win), MPI_Group_free(&everyone), MPI_Comm_free(&comm);
    for (int i = 0; i < threads; i++)
        free(cast[i].model);
    free(own), free(starts);
    learn_place(WORLD);
}

int main(int argc, char **argv)
{
    int wanted = argc > 3 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
    MPI_Init_thread(NULL, NULL, wanted, &given);
    learn_place(WORLD);
    CHECK(argc > 2 && given >= wanted, "usage: SEED EPOCHS [threads]");
    threads = argc > 3 ? THREADS : 1;
    for (enum flavour flavour = CREATE; flavour <= SHARED; flavour++)
        exercise(flavour, atoi(argv[1]), atoi(argv[2]));
    return finish();
}
