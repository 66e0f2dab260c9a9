/* steady flood|persistent|communicators ROUNDS: memory levels off in a long loop. The first half of
 * the rounds may grow the process; the second half may add only a little. */
#include "program.h"

enum { WINDOW = 1000, ALLOWED_KIB = 2048, SEGMENT_KIB = 4608 };

/* Small blocking sends at a receiver that keeps dozing off. Its receives are posted beforehand,
 * since pml/ob1 puts no bound on unexpected messages. */
static void flood(int round)
{
    static int in[WINDOW];
    static MPI_Request requests[WINDOW];
    if (rank == 0) {
        for (int i = 0; i < WINDOW; i++)
            MPI_Irecv(&in[i], 1, MPI_INT, ranks - 1, 0, WORLD, &requests[i]);
        MPI_Send(NULL, 0, MPI_INT, ranks - 1, 0, WORLD);
        if (round % 4 == 0)
            usleep(1000);
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        for (int i = 0; i < WINDOW; i++)
            CHECK(in[i] == round + i, "message %d of round %d is wrong", i, round);
    } else if (rank == ranks - 1) {
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < WINDOW; i++)
            MPI_Send(&(int){round + i}, 1, MPI_INT, 0, 0, WORLD);
    }
}

static void persistent(int round)
{
    enum { PAIRS = 16 };
    int count = round % 8 ? 4 : 5000;
    uint64_t *out = make_words(count, round), *in = make_words(count * PAIRS, -1);
    MPI_Request requests[2 * PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        MPI_Recv_init(in + i * count, count, MPI_UINT64_T, prev, i, WORLD, &requests[i]);
        MPI_Send_init(out, count, MPI_UINT64_T, next, i, WORLD, &requests[PAIRS + i]);
    }
    MPI_Startall(2 * PAIRS, requests);
    MPI_Waitall(2 * PAIRS, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2 * PAIRS; i++) {
        check_words(in + i / 2 * count, count, round);
        MPI_Request_free(&requests[i]);
    }
    free(out);
    free(in);
}

static void communicators(int round)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    trade(comm, next, prev, round % 8 ? 4 : 5000);
    MPI_Comm_free(&comm);
}

/* Which pages of a queue are touched depends on the way of copying that measures best at the moment,
 * so shared ones have a bound of their own. */
static long shared_kib(void)
{
    return number_in("/proc/self/statm", "%*d %*d %ld") * (sysconf(_SC_PAGESIZE) / 1024);
}

int main(int argc, char **argv)
{
    start();
    CHECK(argc == 3 && ranks > 1, "needs a loop, a number of rounds and two ranks");
    void (*body)(int) = *argv[1] == 'f' ? flood : *argv[1] == 'p' ? persistent : communicators;
    int rounds = atoi(argv[2]);
    long halfway = 0, shared = 0, mappings = 0;
    for (int round = 0; round < rounds; round++) {
        if (round == rounds / 2)
            shared = shared_kib(), halfway = resident_kib() - shared, mappings = shared_mappings();
        body(round);
    }
    long growth = resident_kib() - shared_kib() - halfway;
    CHECK(shared_kib() - shared < SEGMENT_KIB * ranks, "shared pages keep growing");
    CHECK(shared_mappings() <= mappings + ranks, "shared mappings keep growing");
    CHECK(growth < ALLOWED_KIB, "grew by %ld KiB in the last %d rounds", growth, rounds / 2);
    return finish();
}
