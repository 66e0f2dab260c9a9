/* teams CASE [COUNT]: what coll/ferrule costs, and how it waits.
 *   many    COUNT communicators, all in use at once, and then COUNT / 20 one after another
 *   sums    COUNT allreduces of 8 bytes
 *   stuck   the last rank joins an allreduce once the file `go` appears; rank 0's id is in `waiting`
 *   dies    the last rank is killed before an allreduce; with a COUNT, that one does not block
 *   sleeps  the others must nap while the last rank is late
 *   unsafe  the root of short collectives sends a message that the others need to join them
 *   longer  a broadcast is longer than its receivers' buffers
 *   device  rank 0 alone has its buffers on the device of pretend_accelerator.c */
#include "program.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include "pretend_device.h"

enum { WARM_UP = 17, BUDGET_KIB = 8 << 10 };

static void sum(MPI_Comm comm, bool blocks)
{
    long own = rank + 1, total = 0;
    MPI_Request request;
    if (blocks)
        MPI_Allreduce(&own, &total, 1, MPI_LONG, MPI_SUM, comm);
    else
        MPI_Iallreduce(&own, &total, 1, MPI_LONG, MPI_SUM, comm, &request),
            MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(total == ranks * (ranks + 1) / 2, "the sum is %ld", total);
}

static void sums(MPI_Comm comm, int count, bool blocks)
{
    while (count-- > 0)
        sum(comm, blocks);
}

static long shared_kib(void)
{
    struct statvfs space;
    CHECK(!statvfs("/dev/shm", &space), "no /dev/shm");
    return (space.f_blocks - space.f_bfree) * space.f_frsize >> 10;
}

static void many(int count)
{
    MPI_Comm *comms = malloc(count * sizeof *comms);
    sums(WORLD, WARM_UP, true), sums(WORLD, WARM_UP, false);
    int mappings = shared_mappings();
    for (int i = 0; i < count; i++)
        MPI_Comm_dup(WORLD, &comms[i]), sums(comms[i], 3, true);
    CHECK(shared_mappings() == mappings, "communicators that were hardly used took shared memory");
    long before = shared_kib();
    for (int i = 0; i < count; i++)
        sums(comms[i], WARM_UP, true);
    CHECK(shared_kib() - before <= ranks * BUDGET_KIB, "they took %ld KiB", shared_kib() - before);
    for (int i = 0; i < count; i++)
        MPI_Comm_free(&comms[i]);
    CHECK(shared_mappings() <= mappings + 4, "%d mappings stay", shared_mappings() - mappings);
    for (int i = 0; i < count / 20; i++)
        MPI_Comm_dup(WORLD, comms), sums(*comms, WARM_UP + 3, true), MPI_Comm_free(comms);
    free(comms);
}

static void stuck(void)
{
    sums(WORLD, WARM_UP, true);
    if (rank == 0) {
        FILE *file = fopen("waiting", "we");
        CHECK(file && fprintf(file, "%d\n", getpid()) > 0 && !fclose(file), "cannot write a file");
    }
    while (rank == ranks - 1 && access("go", F_OK) != 0)
        usleep(10000);
    sum(WORLD, true);
}

static void dies(bool blocks)
{
    sums(WORLD, WARM_UP, blocks);
    MPI_Barrier(WORLD);
    if (rank == ranks - 1)
        raise(SIGKILL);
    sum(WORLD, blocks);
}

static long naps(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

static void sleeps(void)
{
    sums(WORLD, WARM_UP, true);
    long before = naps();
    if (rank == ranks - 1)
        sleep(1);
    sum(WORLD, true);
    CHECK(rank == ranks - 1 || naps() - before >= 5, "it took %ld naps", naps() - before);
}

static void ahead_of_a_message(int count)
{
    sums(WORLD, WARM_UP, true);
    if (rank != 0)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 1, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) {
        int word = rank == 0 ? i : -1;
        MPI_Bcast(&word, 1, MPI_INT, 0, WORLD);
        CHECK(word == i, "broadcast %d gave %d", i, word);
    }
    for (int to = 1; to < ranks && rank == 0; to++)
        MPI_Send(NULL, 0, MPI_BYTE, to, 1, WORLD);
    sum(WORLD, true);
}

static void longer(void)
{
    int words[3] = {rank, rank, rank};
    sums(WORLD, WARM_UP, true);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int error = MPI_Bcast(words, rank == 0 ? 3 : 2, MPI_INT, 0, WORLD);
    CHECK(error == (rank == 0 ? MPI_SUCCESS : MPI_ERR_TRUNCATE), "the error is %d", error);
    CHECK(words[1] == 0 && words[2] == rank, "it left %d and %d", words[1], words[2]);
    sum(WORLD, true);
}

static void device(void)
{
    int word[1], *buffer = rank == 0 ? to_device(word) : word;
    MPI_Request request;
    sums(WORLD, WARM_UP, true), sums(WORLD, WARM_UP, false);
    for (int root = 0; root < ranks; root++) {
        *word = rank + 1;
        MPI_Bcast(buffer, 1, MPI_INT, root, WORLD);
        MPI_Iallreduce(MPI_IN_PLACE, buffer, 1, MPI_INT, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(*word == (root + 1) * ranks, "the sum is %d", *word);
    }
}

int main(int argc, char **argv)
{
    start();
    int count = argc > 2 ? atoi(argv[2]) : 0;
    if (!strcmp(argv[1], "many"))
        many(count);
    else if (!strcmp(argv[1], "sums"))
        sums(WORLD, count, true);
    else if (!strcmp(argv[1], "stuck"))
        stuck();
    else if (!strcmp(argv[1], "dies"))
        dies(count == 0);
    else if (!strcmp(argv[1], "sleeps"))
        sleeps();
    else if (!strcmp(argv[1], "unsafe"))
        ahead_of_a_message(count);
    else if (!strcmp(argv[1], "device"))
        device();
    else
        longer();
    return finish();
}
