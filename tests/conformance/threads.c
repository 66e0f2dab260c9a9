/* MPI_THREAD_MULTIPLE: eight threads a rank, all inside MPI at once. */
#include "conformance.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREAD_COUNT = 8 };

static pthread_barrier_t start;
static void (*thread_body)(int thread);

static void *thread_main(void *thread)
{
    pthread_barrier_wait(&start);
    thread_body((int)(intptr_t)thread);
    return NULL;
}

static void in_threads(void (*body)(int thread))
{
    pthread_t threads[THREAD_COUNT];
    thread_body = body;
    pthread_barrier_init(&start, NULL, THREAD_COUNT);
    for (intptr_t i = 0; i < THREAD_COUNT; i++)
        CHECK(!pthread_create(&threads[i], NULL, thread_main, (void *)i), "cannot start a thread");
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&start);
}

static void greet_everyone(int thread)
{
    size_t length = ladder(thread % 6);
    struct sends sends = begin_sends(ranks);
    for (int to = 0; to < ranks; to++)
        post_send(&sends, length, key_of(rank, thread), to, thread, WORLD);
    for (int from = 0; from < ranks; from++)
        FINISH_RECEIVE(post_receive(length, from, thread, WORLD), from, thread, length,
                       key_of(from, thread));
    finish_sends(sends);
}

static void first_contact(void)
{
    in_threads(greet_everyone);
}

static void stream(int thread)
{
    int count = LADDER_STEPS + scaled(300);
    struct sends sends = begin_sends(count);
    for (int i = 0; i < count; i++)
        post_send(&sends, ladder(i < LADDER_STEPS ? i : i % 5), key_of(rank, i) + thread, next,
                  thread, WORLD);
    for (int i = 0; i < count; i++) {
        size_t length = ladder(i < LADDER_STEPS ? i : i % 5);
        FINISH_RECEIVE(post_receive(length, prev, thread, WORLD), prev, thread, length,
                       key_of(prev, i) + thread);
    }
    finish_sends(sends);
}

static void streams(void)
{
    in_threads(stream);
}

static atomic_int *times_received;

/* The threads compete for the same messages, and each message reaches exactly one of them. */
static void compete(int thread)
{
    int each = 2 + scaled(40);
    struct sends sends = begin_sends(each);
    for (int tag = thread * each; tag < (thread + 1) * each; tag++)
        post_send(&sends, ladder(tag % 7), key_of(rank, tag), next, tag, WORLD);
    for (int i = 0; i < each; i++) {
        MPI_Message message;
        MPI_Status status;
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        int tag = status.MPI_TAG;
        CHECK(tag < THREAD_COUNT * each && !times_received[tag]++, "tag %d came twice", tag);
        CHECK_STATUS(&status, prev, tag, ladder(tag % 7));
        struct buffer in = blank_buffer(ladder(tag % 7), i);
        MPI_Mrecv(in.data, in.length, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        CONSUME(in, in.length, key_of(prev, tag));
    }
    finish_sends(sends);
}

static void matched_probe(void)
{
    times_received = allocate(THREAD_COUNT * (2 + scaled(40)) * sizeof *times_received);
    in_threads(compete);
    free(times_received);
}

static void cancel_in_thread(int thread)
{
    race_cancel_with_arrival(thread, 2 + scaled(20));
}

static void cancel(void)
{
    in_threads(cancel_in_thread);
}

static MPI_Comm comms[THREAD_COUNT];

static void random_in_thread(int thread)
{
    for (int round = 0; round < scaled(4); round++) {
        random_round(comms[thread], round * THREAD_COUNT + thread, ranks * (5 + scaled(60)));
        MPI_Barrier(comms[thread]);
    }
}

static void random_traffic(void)
{
    for (int i = 0; i < THREAD_COUNT; i++)
        MPI_Comm_dup(WORLD, &comms[i]);
    in_threads(random_in_thread);
    for (int i = 0; i < THREAD_COUNT; i++)
        MPI_Comm_free(&comms[i]);
}

static MPI_Win window;

static void put_and_get_back(int thread)
{
    for (int round = 0; round < 2 + scaled(8); round++) {
        size_t length = ladder(1 + (round + thread) % 5);
        MPI_Aint at = thread * ladder(5);
        struct buffer out = filled_buffer(length, round, key_of(rank, round) + thread);
        struct buffer in = blank_buffer(length, thread);
        MPI_Put(out.data, out.length, MPI_BYTE, next, at, out.length, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        MPI_Get(in.data, in.length, MPI_BYTE, next, at, in.length, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        CONSUME(in, length, key_of(rank, round) + thread);
        discard(out);
    }
}

static void one_sided(void)
{
    void *memory = allocate(THREAD_COUNT * ladder(5));
    MPI_Win_create(memory, THREAD_COUNT * ladder(5), 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    in_threads(put_and_get_back);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(memory);
}

const struct test_case thread_cases[] = {
    {"threads.first_contact", first_contact, THREADS},
    {"threads.streams", streams, THREADS},
    {"threads.matched_probe", matched_probe, THREADS},
    {"threads.cancel", cancel, THREADS},
    {"threads.random", random_traffic, THREADS},
    {"windows.threads", one_sided, THREADS},
    {0},
};
