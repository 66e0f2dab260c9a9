/* One collective at a time, with random arguments, checked against what each rank works out alone. */
#ifndef NAIVE_H
#define NAIVE_H

#include "conformance.h"

struct round {
    MPI_Comm comm;
    int rank, ranks, root;
    uint64_t key;         /* names the data */
    uint64_t shared, own; /* random states: the first is the same on all ranks */
    int words;            /* the length of a block, in 4-byte words */
    bool in_place;
};

/* The lengths reach up to about `longest` bytes in all. */
struct round new_round(MPI_Comm comm, uint64_t key, size_t longest);

/* How one rank lays out its words. The forms have one type signature. */
struct form {
    MPI_Datatype type;
    int stride, skip; /* in words: from one to the next, and before the first */
};
struct form pick_form(struct round *round);
void drop_form(struct form form);

/* Room for `words`, with every byte BLANK. */
uint32_t *blank_words(struct form form, size_t words);
void write_words(uint32_t *buffer, struct form form, size_t first, int words, uint64_t key);
/* Compares all of two buffers, gaps included, and frees them. */
void compare_words(const char *name, uint32_t *got, uint32_t *wanted, struct form form, size_t words);

enum manner { BLOCKING, IMMEDIATE, PERSISTENT };

/* A collective that has been made, and whose buffers `check_pending` checks and frees. */
struct pending {
    const char *name;
    MPI_Request request;
    void *got, *wanted, *input, *fresh; /* `fresh` is what `got` held before */
    size_t bytes;
};
struct pending begin_barrier(struct round round, enum manner manner);
struct pending begin_bcast(struct round round, enum manner manner);
struct pending begin_allreduce(struct round round, enum manner manner);
void check_pending(struct pending *pending, bool last_time);

void try_reduce(struct round round);
void try_reduce_scatter(struct round round);
void try_allgather(struct round round);
void try_gather(struct round round);
void try_scatter(struct round round);
void try_alltoall(struct round round);

#if OMPI_MAJOR_VERSION == 4
#include <mpi-ext.h>
#define MPI_Barrier_init MPIX_Barrier_init
#define MPI_Bcast_init MPIX_Bcast_init
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif

#endif
