/* What the topics of the conformance suite share. main.c has the command line. */
#ifndef CONFORMANCE_H
#define CONFORMANCE_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)
#define WORLD MPI_COMM_WORLD
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum needs { ALWAYS, THREADS /* runs only with --threads */, NAMED /* runs only if named */ };

/* Every rank calls `run`. A topic is an array of cases that ends with an empty one. */
struct test_case {
    const char *name;
    void (*run)(void);
    enum needs needs;
};

extern const struct test_case cancel_cases[], collective_cases[], datatype_cases[], flood_cases[],
    mode_cases[], naive_cases[], order_cases[], persistent_cases[], probe_cases[], random_cases[],
    size_cases[], thread_cases[], truncate_cases[], typemap_cases[], window_cases[];

/* Most cases send to `next` and receive from `prev`, which works for any number of ranks. */
extern int rank, ranks, next, prev;
extern uint64_t seed;
extern double scale, seconds;

_Noreturn void fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define CHECK(condition, ...) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __VA_ARGS__))

/* A repeat count, shrunk by --scale and by the number of ranks; at least 1. */
int scaled(int count);
/* A length, cut to the longest that --scale allows. */
size_t capped(size_t length);
/* Lengths that reach each protocol of any transport: inline, eager, fragments, single copy. */
enum { LADDER_STEPS = 8 };
size_t ladder(int step);

uint64_t random_next(uint64_t *state);
size_t random_below(uint64_t *state, size_t bound);
/* Names the contents of one message, so that its receiver can tell it from every other. */
uint64_t key_of(int sender, uint64_t number);

void *allocate(size_t length);
void fill(void *data, size_t length, uint64_t key);
/* The offset of the first byte that `fill` would not have written, or `length`. */
size_t first_difference(const void *data, size_t length, uint64_t key);

/* `length` bytes at `skew` bytes past an aligned address, between guard bytes. */
struct buffer {
    unsigned char *block, *data;
    int length;
};
enum { BLANK = 0xa5 };
struct buffer blank_buffer(size_t length, unsigned skew);
struct buffer filled_buffer(size_t length, unsigned skew, uint64_t key);
/* Checks that the buffer holds `length` bytes of `key` and is otherwise untouched; frees it. */
#define CONSUME(buffer, length, key) consume(__FILE__, __LINE__, buffer, length, key)
void consume(const char *file, int line, struct buffer buffer, size_t length, uint64_t key);
void discard(struct buffer buffer);

#define CHECK_STATUS(status, source, tag, length) \
    check_status(__FILE__, __LINE__, status, source, tag, length)
void check_status(const char *file, int line, const MPI_Status *status, int source, int tag,
                  size_t length);

/* Nonblocking sends of filled buffers, which `finish_sends` waits for and frees. */
struct sends {
    struct buffer *buffers;
    MPI_Request *requests;
    int count;
};
struct sends begin_sends(int most);
void post_send(struct sends *sends, size_t length, uint64_t key, int to, int tag, MPI_Comm comm);
void finish_sends(struct sends sends);

struct receive {
    struct buffer buffer;
    MPI_Request request;
};
struct receive post_receive(size_t room, int from, int tag, MPI_Comm comm);
/* Waits for a receive, checks its status, its data and its guards, and frees it. */
#define FINISH_RECEIVE(receive, from, tag, length, key) \
    finish_receive(__FILE__, __LINE__, receive, from, tag, length, key)
void finish_receive(const char *file, int line, struct receive receive, int from, int tag,
                    size_t length, uint64_t key);

/* Tells `to` that this rank got here, and waits to hear the same from `from`. Messages keep their
 * order, so whatever `from` sent to this rank earlier has arrived by then. */
void signal_ring(int to, int from);

/* The type of MPI_Isend, MPI_Send_init and their kin. */
typedef int request_send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
/* Gives buffered sends room for every length of the ladder, `ladders` times over. */
void attach_send_buffer(int ladders);
void detach_send_buffer(void);

/* Pieces that the thread cases run concurrently. */
void random_round(MPI_Comm comm, uint64_t round_seed, int messages);
void race_cancel_with_arrival(int tag, int rounds);

#endif
