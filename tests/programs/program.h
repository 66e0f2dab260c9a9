/* What the small test programs share. Each is one C file, which may include this. */
#ifndef PROGRAM_H
#define PROGRAM_H

#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

#define CHECK(condition, ...)                                    \
    do {                                                         \
        if (!(condition)) {                                      \
            char why_[256];                                      \
            snprintf(why_, sizeof why_, __VA_ARGS__);            \
            fprintf(stderr, "rank %d FAILED: %s\n", rank, why_); \
            exit(1);                                             \
        }                                                        \
    } while (0)

static int rank, ranks, next, prev;

static inline void learn_place(MPI_Comm comm)
{
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &ranks);
    next = (rank + 1) % ranks;
    prev = (rank + ranks - 1) % ranks;
}

static inline void start(void)
{
    MPI_Init(NULL, NULL);
    learn_place(WORLD);
}

static inline int finish(void)
{
    MPI_Finalize();
    if (rank == 0)
        puts("passed");
    return 0;
}

static inline uint64_t word_of(uint64_t key, size_t index)
{
    return (key << 40 | 1) + index * 0x9e3779b97f4a7c15;
}

/* Words that no other key, and no other offset, gives. The caller frees them. */
static inline uint64_t *make_words(size_t count, uint64_t key)
{
    uint64_t *words = malloc(count * sizeof *words + 1);
    CHECK(words, "cannot allocate %zu words", count);
    for (size_t i = 0; i < count; i++)
        words[i] = word_of(key, i);
    return words;
}

static inline void check_words(const uint64_t *words, size_t count, uint64_t key)
{
    for (size_t i = 0; i < count; i++)
        CHECK(words[i] == word_of(key, i), "word %zu of %zu is wrong", i, count);
}

/* Sends `count` words to one rank while receiving as many from another, and verifies them. */
static inline void trade(MPI_Comm comm, int to, int from, int count)
{
    int me;
    MPI_Comm_rank(comm, &me);
    uint64_t *out = make_words(count, me + 1), *in = make_words(count, 0);
    MPI_Sendrecv(out, count, MPI_UINT64_T, to, 0, in, count, MPI_UINT64_T, from, 0, comm,
                 MPI_STATUS_IGNORE);
    check_words(in, count, from + 1);
    free(out);
    free(in);
}

/* A barrier of the first `count` ranks that needs no MPI. Each has a `number` of its own. */
static inline void meet_by_files(int number, int count, void (*meanwhile)(void))
{
    char path[32];
    snprintf(path, sizeof path, "met.%d.%d", number, rank);
    CHECK(!close(creat(path, 0600)), "cannot make %s", path);
    for (int other = 0; other < count; other++) {
        snprintf(path, sizeof path, "met.%d.%d", number, other);
        while (access(path, F_OK))
            meanwhile();
    }
}

/* The number that `format` scans from a line of the file. */
static inline long number_in(const char *path, const char *format)
{
    char line[1024];
    long number = -1;
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file))
        sscanf(line, format, &number);
    CHECK(number >= 0 && !fclose(file), "cannot read %s", path);
    return number;
}

static inline long resident_kib(void)
{
    return number_in("/proc/self/statm", "%*d %ld") * (sysconf(_SC_PAGESIZE) / 1024);
}

static inline int shared_mappings(void)
{
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps, "cannot read /proc/self/maps");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "ferrule") && strstr(line, " rw-s ");
    fclose(maps);
    return count;
}

static inline int open_descriptors(void)
{
    int count = 0;
    DIR *dir = opendir("/proc/self/fd");
    CHECK(dir, "cannot read /proc/self/fd");
    while (readdir(dir))
        count++;
    closedir(dir);
    return count - 3; /* ".", ".." and the directory itself */
}

#endif
