/* Every collective against a naive result. These cases run only when named. */
#include "naive.h"

#include <pthread.h>
#include <time.h>

/* More collectives than a component may leave to another before it takes over. */
enum { WARM_UP = 20, BURST = 6 };

static struct pending (*const beginners[])(struct round, enum manner) = {begin_barrier, begin_bcast,
                                                                         begin_allreduce};

static size_t longest(void)
{
    return capped(4 * MIB / ranks) / (ranks > 20 ? 8 : 1);
}

static int rounds(int count)
{
    return (int)(count * scale) + 9;
}

static void warm_up(MPI_Comm comm)
{
    for (int i = 0; i < WARM_UP; i++) {
        struct pending barrier = begin_barrier(new_round(comm, i, 0), IMMEDIATE);
        MPI_Barrier(comm);
        check_pending(&barrier, true);
    }
}

static void nap(long microseconds)
{
    nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL);
}

/* Each blocking collective in turn. With `naps`, some rank is late for each. */
static void mix(MPI_Comm comm, uint64_t key, int count, bool naps)
{
    static void (*const others[])(struct round) = {try_reduce, try_reduce_scatter, try_allgather,
                                                   try_gather, try_scatter,        try_alltoall};
    for (int i = 0; i < count; i++) {
        struct round round = new_round(comm, key_of(i, key), longest());
        int which = i % (COUNT(beginners) + COUNT(others));
        if (naps && (int)(key_of(i, key + 1) % round.ranks) == round.rank)
            nap(2000);
        if (which < COUNT(beginners)) {
            struct pending it = beginners[which](round, BLOCKING);
            check_pending(&it, true);
        } else {
            others[which - COUNT(beginners)](round);
        }
    }
}

/* Several at once, with blocking ones before they end. Each rank waits in an order of its own. */
static void bursts(MPI_Comm comm, uint64_t key, int count)
{
    for (int i = 0; i < count; i++) {
        struct pending pending[BURST];
        for (int k = 0; k < BURST; k++) {
            struct round round = new_round(comm, key_of(i * BURST + k, key), longest());
            pending[k] = beginners[(i + k) % COUNT(beginners)](round, IMMEDIATE);
        }
        mix(comm, key + i, i % 4, false);
        for (int k = 0; k < BURST; k++)
            check_pending(&pending[(k + rank) % BURST], true);
    }
}

static void world(void)
{
    warm_up(WORLD);
    mix(WORLD, 1, rounds(600), false);
}

static void immediate(void)
{
    warm_up(WORLD);
    bursts(WORLD, 2, rounds(40) / 2);
}

/* Ranks start the requests in different orders. */
static void persistent(void)
{
    for (int i = 0; i < rounds(20) / 4; i++) {
        struct pending pending[BURST];
        for (int k = 0; k < BURST; k++) {
            struct round round = new_round(WORLD, key_of(i * BURST + k, 3), longest());
            round.words++;
            pending[k] = beginners[k % COUNT(beginners)](round, PERSISTENT);
        }
        for (int again = 3; again-- > 0;) {
            for (int k = 0; k < BURST; k++)
                MPI_Start(&pending[(k + rank) % BURST].request);
            for (int k = 0; k < BURST; k++)
                check_pending(&pending[k], again == 0);
        }
    }
}

/* Communicators of the first 1 to 17 ranks of a shuffle, beside those of the other ranks. */
static void split(void)
{
    for (int size = 1; size <= 17 && size <= ranks; size++) {
        int place = (rank * (ranks % 7 ? 7 : 5) + size) % ranks;
        MPI_Comm comm;
        MPI_Comm_split(WORLD, place < size, size % 3 ? place : rank, &comm);
        warm_up(comm);
        mix(comm, 4 + size, rounds(60), false);
        bursts(comm, 5 + size, 1);
        MPI_Comm_free(&comm);
    }
}

/* Open MPI runs collectives of its own for a new communicator, whenever each rank gets to them. */
static void duplicate(void)
{
    for (int i = 0; i < rounds(10); i++) {
        MPI_Comm comm;
        MPI_Request request;
        int done;
        MPI_Comm_idup(WORLD, &comm, &request);
        for (int k = 0; k < 50 * (rank % 2); k++)
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        mix(WORLD, 6 + i, 3, false);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        warm_up(comm);
        /* The request must keep its communicator. On 4.1, coll/libnbc's do not. */
        for (int k = 0; k < 20; k++) {
            MPI_Ibarrier(comm, &request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        struct pending last = begin_barrier(new_round(comm, i, longest()), IMMEDIATE);
        MPI_Comm_free(&comm);
        check_pending(&last, true);
    }
}

static void late(void)
{
    warm_up(WORLD);
    mix(WORLD, 7, rounds(60), true);
    for (int i = 0; i < 4; i++) {
        double entered, latest;
        nap(rank == i % ranks ? 20000 : 0);
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        entered = now.tv_sec + 1e-9 * now.tv_nsec;
        struct pending barrier = begin_barrier(new_round(WORLD, i, 0), i % 2 ? IMMEDIATE : BLOCKING);
        check_pending(&barrier, true);
        clock_gettime(CLOCK_REALTIME, &now);
        MPI_Allreduce(&entered, &latest, 1, MPI_DOUBLE, MPI_MAX, WORLD);
        CHECK(now.tv_sec + 1e-9 * now.tv_nsec >= latest, "a barrier ended before all had entered");
    }
}

/* Ranks that only give can be any number of collectives ahead of one that sleeps. */
static void ahead(void)
{
    warm_up(WORLD);
    for (int gives = 0; gives < 2; gives++) {
        nap(rank == ranks - 1 ? 50000 : 0);
        for (int i = 0; i < 600 / (ranks > 20 ? 2 : 1); i++) {
            struct round round = new_round(WORLD, key_of(i, 8), i % 50 ? 100 : 8 * KIB);
            round.root = gives ? 0 : ranks - 1;
            if (gives) {
                struct pending it = begin_bcast(round, BLOCKING);
                check_pending(&it, true);
            } else {
                (i % 2 ? try_reduce : try_gather)(round);
            }
        }
    }
}

/* A rank has to serve a long message while it waits in a collective that the receiver is late for. */
static void beside_messages(void)
{
    warm_up(WORLD);
    for (int i = 0; i < 9; i++) {
        struct sends sends = begin_sends(1);
        if (rank == 0)
            post_send(&sends, capped(MIB), key_of(0, i), next, 5, WORLD);
        if (prev == 0) {
            struct receive receive = post_receive(capped(MIB), 0, 5, WORLD);
            FINISH_RECEIVE(receive, 0, 5, capped(MIB), key_of(0, i));
        }
        mix(WORLD, 9 + i, 3, false);
        finish_sends(sends);
    }
}

/* Sums that depend on their order have the same bits on every rank, and each time. */
static void same_bits(void)
{
    warm_up(WORLD);
    for (size_t count = 1; count * 8 <= longest(); count = count * 9 + 1) {
        double *own = allocate(8 * count), *sums[2] = {allocate(8 * count), allocate(8 * count)};
        uint64_t state = key_of(rank, count);
        for (size_t i = 0; i < count; i++)
            own[i] = 1.0 / (1 + random_below(&state, 1000)) - 0.01;
        for (int again = 0; again < 2; again++) {
            nap(rank == again ? 1000 : 0);
            MPI_Allreduce(own, sums[again], (int)count, MPI_DOUBLE, MPI_SUM, WORLD);
        }
        MPI_Bcast(sums[0], (int)count, MPI_DOUBLE, 0, WORLD);
        CHECK(!memcmp(sums[0], sums[1], 8 * count), "sums of %zu doubles differ", count);
        free(own), free(sums[0]), free(sums[1]);
    }
}

static void *in_thread(void *argument)
{
    MPI_Comm comm = *(MPI_Comm *)argument;
    warm_up(comm);
    mix(comm, 10, rounds(100), false);
    bursts(comm, 11, rounds(10) / 3);
    return NULL;
}

/* Without --threads, the communicators take turns. */
static void threads(void)
{
    MPI_Comm comms[3];
    pthread_t workers[COUNT(comms)];
    int level;
    MPI_Query_thread(&level);
    for (int i = 0; i < COUNT(comms); i++)
        MPI_Comm_split(WORLD, 0, i == 1 ? -rank : rank, &comms[i]);
    for (int i = 0; i < COUNT(comms); i++)
        if (level == MPI_THREAD_MULTIPLE)
            CHECK(!pthread_create(&workers[i], NULL, in_thread, &comms[i]), "no thread");
    for (int i = 0; i < COUNT(comms); i++) {
        if (level == MPI_THREAD_MULTIPLE)
            pthread_join(workers[i], NULL);
        else
            in_thread(&comms[i]);
        MPI_Comm_free(&comms[i]);
    }
}

const struct test_case naive_cases[] = {
    {"naive.world", world, NAMED},
    {"naive.immediate", immediate, NAMED},
    {"naive.persistent", persistent, NAMED},
    {"naive.split", split, NAMED},
    {"naive.duplicate", duplicate, NAMED},
    {"naive.late", late, NAMED},
    {"naive.ahead", ahead, NAMED},
    {"naive.beside_messages", beside_messages, NAMED},
    {"naive.same_bits", same_bits, NAMED},
    {"naive.threads", threads, NAMED},
    {0},
};
