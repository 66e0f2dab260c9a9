/* The collectives that only move data. Ranks use different datatypes. */
#include "naive.h"

enum { MARGIN = 4 };

struct round new_round(MPI_Comm comm, uint64_t key, size_t longest)
{
    struct round round = {.comm = comm, .key = key, .shared = key_of(0, key)};
    MPI_Comm_rank(comm, &round.rank);
    MPI_Comm_size(comm, &round.ranks);
    round.own = key_of(round.rank + 1, key);
    round.root = (int)random_below(&round.shared, round.ranks);
    round.in_place = random_below(&round.shared, 3) == 0;
    size_t most[] = {3, 16, 16, 300, 3000, longest / 4};
    size_t bound = most[random_below(&round.shared, COUNT(most))];
    round.words = (int)random_below(&round.shared, 1 + (bound < longest / 4 ? bound : longest / 4));
    return round;
}

struct form pick_form(struct round *round)
{
    struct form form = {MPI_UINT32_T, 1, 0};
    int choice = (int)random_below(&round->own, 5);
    if (choice > 1)
        return form;
    MPI_Datatype shifted;
    form.stride = 1 + 2 * choice, form.skip = 2;
    MPI_Type_create_indexed_block(1, 1, &form.skip, MPI_UINT32_T, &shifted);
    MPI_Type_create_resized(shifted, 4 * form.skip, 4 * form.stride, &form.type);
    MPI_Type_commit(&form.type);
    MPI_Type_free(&shifted);
    return form;
}

void drop_form(struct form form)
{
    if (form.type != MPI_UINT32_T)
        MPI_Type_free(&form.type);
}

static size_t bytes_of(struct form form, size_t words)
{
    return 4 * (words * form.stride + MARGIN);
}

uint32_t *blank_words(struct form form, size_t words)
{
    return memset(allocate(bytes_of(form, words)), BLANK, bytes_of(form, words));
}

void write_words(uint32_t *buffer, struct form form, size_t first, int words, uint64_t key)
{
    for (int i = 0; i < words; i++)
        buffer[form.skip + (first + i) * form.stride] = (uint32_t)(key >> 7) + 2654435761u * i;
}

void compare_words(const char *name, uint32_t *got, uint32_t *wanted, struct form form, size_t words)
{
    CHECK(!memcmp(got, wanted, bytes_of(form, words)), "%s of %zu words in all", name, words);
    free(got);
    free(wanted);
}

/* The datatype is freed at once, as MPI allows. */
struct pending begin_bcast(struct round round, enum manner manner)
{
    struct form form = pick_form(&round);
    struct pending it = {"bcast", MPI_REQUEST_NULL, .bytes = bytes_of(form, round.words)};
    it.wanted = blank_words(form, round.words), it.fresh = blank_words(form, round.words);
    write_words(it.wanted, form, 0, round.words, key_of(0, round.key));
    if (round.rank == round.root)
        memcpy(it.fresh, it.wanted, it.bytes);
    it.got = memcpy(allocate(it.bytes), it.fresh, it.bytes);
    if (manner == BLOCKING)
        MPI_Bcast(it.got, round.words, form.type, round.root, round.comm);
    else if (manner == IMMEDIATE)
        MPI_Ibcast(it.got, round.words, form.type, round.root, round.comm, &it.request);
    else
        MPI_Bcast_init(it.got, round.words, form.type, round.root, round.comm, MPI_INFO_NULL,
                       &it.request);
    drop_form(form);
    return it;
}

/* A buffer with a block for each rank. */
struct array {
    struct form form;
    int *counts, *starts;
    size_t words;
};

/* Blocks of a "v" call differ in length, and lie in reverse order with a gap after each. */
static int length_of(const struct round *round, bool varied, int pair)
{
    int words = round->words / round->ranks + (round->words < 4 * round->ranks ? round->words % 4 : 0);
    int lengths[] = {words, 0, words / 2, words % 5, words};
    return varied ? lengths[key_of(pair, round->key) % COUNT(lengths)] : words;
}

/* With `other` at 0 or more, a block's length depends on both of its ranks, the same either way. */
static struct array new_array(struct round *round, bool varied, int other)
{
    size_t size = round->ranks * sizeof(int);
    struct array array = {pick_form(round), allocate(size), allocate(size), 0};
    for (int i = 0; i < round->ranks; i++) {
        int at = varied ? round->ranks - 1 - i : i;
        array.counts[at] = length_of(round, varied, other < 0 ? at : at * other + at + other);
        array.starts[at] = (int)array.words;
        array.words += array.counts[at] + varied;
    }
    return array;
}

/* Block i gets the data of `key_of(i, key)`, unless `only` names another. */
static uint32_t *filled(const struct round *round, struct array array, int only, uint64_t key)
{
    uint32_t *buffer = blank_words(array.form, array.words);
    for (int i = 0; i < round->ranks; i++)
        if (only < 0 || only == i)
            write_words(buffer, array.form, array.starts[i], array.counts[i], key_of(i, key));
    return buffer;
}

static void drop_array(struct array array)
{
    drop_form(array.form);
    free(array.counts);
    free(array.starts);
}

static uint32_t *own_block(const struct round *round, struct form form, int words)
{
    uint32_t *block = blank_words(form, words);
    write_words(block, form, 0, words, key_of(round->rank, round->key));
    return block;
}

static void gather(struct round round, bool to_all)
{
    bool varied = random_below(&round.shared, 2), gets = to_all || round.rank == round.root;
    struct array all = new_array(&round, varied, -1);
    struct form form = pick_form(&round);
    int words = all.counts[round.rank];
    bool in_place = round.in_place && gets;
    uint32_t *own = own_block(&round, form, words), *from = in_place ? MPI_IN_PLACE : own;
    uint32_t *got = gets ? filled(&round, all, in_place ? round.rank : round.ranks, round.key) : NULL;
    MPI_Datatype sent = in_place ? MPI_DATATYPE_NULL : form.type;
    MPI_Datatype type = gets ? all.form.type : MPI_DATATYPE_NULL;
    if (to_all && varied)
        MPI_Allgatherv(from, words, sent, got, all.counts, all.starts, type, round.comm);
    else if (to_all)
        MPI_Allgather(from, words, sent, got, words, type, round.comm);
    else if (varied)
        MPI_Gatherv(from, words, sent, got, gets ? all.counts : NULL, gets ? all.starts : NULL, type,
                    round.root, round.comm);
    else
        MPI_Gather(from, words, sent, got, words, type, round.root, round.comm);
    if (gets)
        compare_words(to_all ? "allgather" : "gather", got, filled(&round, all, -1, round.key),
                      all.form, all.words);
    free(own);
    drop_form(form);
    drop_array(all);
}

void try_allgather(struct round round)
{
    gather(round, true);
}

void try_gather(struct round round)
{
    gather(round, false);
}

void try_scatter(struct round round)
{
    bool varied = random_below(&round.shared, 2), gives = round.rank == round.root;
    struct array all = new_array(&round, varied, -1);
    struct form form = pick_form(&round);
    int words = all.counts[round.rank];
    bool in_place = round.in_place && gives;
    uint32_t *from = gives ? filled(&round, all, -1, round.key) : NULL;
    uint32_t *got = in_place ? MPI_IN_PLACE : blank_words(form, words);
    MPI_Datatype type = gives ? all.form.type : MPI_DATATYPE_NULL;
    if (varied)
        MPI_Scatterv(from, gives ? all.counts : NULL, gives ? all.starts : NULL, type, got, words,
                     form.type, round.root, round.comm);
    else
        MPI_Scatter(from, words, type, got, words, form.type, round.root, round.comm);
    if (!in_place)
        compare_words("scatter", got, own_block(&round, form, words), form, words);
    free(from);
    drop_form(form);
    drop_array(all);
}

void try_alltoall(struct round round)
{
    bool varied = random_below(&round.shared, 2);
    struct array out = new_array(&round, varied, round.rank);
    struct array back = new_array(&round, varied, round.rank);
    uint64_t key = round.key + round.rank;
    uint32_t *own = filled(&round, out, -1, key), *from = round.in_place ? MPI_IN_PLACE : own;
    uint32_t *got = filled(&round, back, round.in_place ? -1 : round.ranks, key);
    uint32_t *wanted = blank_words(back.form, back.words);
    for (int i = 0; i < round.ranks; i++)
        write_words(wanted, back.form, back.starts[i], back.counts[i],
                    key_of(round.rank, round.key + i));
    if (varied)
        MPI_Alltoallv(from, out.counts, out.starts, out.form.type, got, back.counts, back.starts,
                      back.form.type, round.comm);
    else
        MPI_Alltoall(from, out.counts[0], out.form.type, got, back.counts[0], back.form.type,
                     round.comm);
    compare_words("alltoall", got, wanted, back.form, back.words);
    free(own);
    drop_array(out);
    drop_array(back);
}
