/* Operations end while a rank stays out of MPI. That rank waits for a file, which another makes only
 * once its own part is over. The argument names the kind of operation. */
#include "program.h"

#include <sys/wait.h>

enum { WORDS = 1 << 20 };
static int meetings;

static void nap(void) { usleep(1000); }

static void meet(void) { meet_by_files(meetings++, ranks, nap); }

/* Rank 0 finishes before the meeting, and the others only after it. */
static void finish_apart(int count, MPI_Request *requests)
{
    if (rank != 0)
        meet();
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    if (rank == 0)
        meet();
}

static void exchange(MPI_Datatype type, int count, bool persistent)
{
    uint64_t *out = make_words(WORDS, rank + 1), *in = make_words(WORDS, prev + 1);
    MPI_Request requests[2];
    for (int i = 0; i < WORDS; i += 2)
        in[i] = 0;
    (persistent ? MPI_Recv_init : MPI_Irecv)(in, count, type, prev, 0, WORLD, requests);
    (persistent ? MPI_Send_init : MPI_Isend)(out, count, type, next, 0, WORLD, requests + 1);
    if (persistent)
        MPI_Startall(2, requests);
    if (!fork())
        _exit(0);
    wait(NULL);
    finish_apart(2, requests);
    check_words(in, WORDS, prev + 1);
    for (int i = 0; persistent && i < 2; i++)
        MPI_Request_free(requests + i);
    free(out), free(in);
}

static void messages(void)
{
    MPI_Datatype gaps;
    MPI_Type_vector(WORDS / 2, 1, 2, MPI_UINT64_T, &gaps);
    MPI_Type_commit(&gaps);
    exchange(MPI_UINT64_T, WORDS, false);
    exchange(MPI_UINT64_T, WORDS, true);
    exchange(gaps, 1, false);
    MPI_Type_free(&gaps);
}

/* The receive is over before the rank knows it, so it cannot be cancelled. */
static void cancel(void)
{
    uint64_t *words = make_words(WORDS, rank + 1);
    if (rank == 0)
        MPI_Ssend(words, WORDS, MPI_UINT64_T, 1, 0, WORLD);
    MPI_Request request;
    MPI_Status status;
    int cancelled;
    if (rank == 1)
        MPI_Irecv(words, WORDS, MPI_UINT64_T, 0, 0, WORLD, &request);
    meet();
    if (rank == 1) {
        MPI_Cancel(&request), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled, "a matched receive was cancelled");
        check_words(words, WORDS, 1);
    }
    free(words);
}

static void collectives(void)
{
    MPI_Request requests[3];
    for (int i = 0; i < 20; i++)
        MPI_Ibarrier(WORLD, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
    uint64_t *words = make_words(WORDS, rank + 1);
    double *sums = malloc(WORDS * sizeof *sums);
    for (int i = 0; i < WORDS; i++)
        sums[i] = i + rank;
    MPI_Iallreduce(MPI_IN_PLACE, sums, WORDS, MPI_DOUBLE, MPI_SUM, WORLD, requests);
    MPI_Ibcast(words, WORDS, MPI_UINT64_T, ranks - 1, WORLD, requests + 1);
    MPI_Ibarrier(WORLD, requests + 2);
    finish_apart(3, requests);
    check_words(words, WORDS, ranks);
    for (int i = 0; i < WORDS; i++)
        CHECK(sums[i] == (double)i * ranks + ranks * (ranks - 1) / 2, "sum %d is wrong", i);
    free(words), free(sums);
}

/* How often the helper thread has gone to sleep, or -1 if there is none. */
static long helper_sleeps(void)
{
    long count = -1;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[64], name[32] = "";
        snprintf(path, sizeof path, "/proc/self/task/%.20s/status", task->d_name);
        FILE *status = fopen(path, "re");
        if (status && fscanf(status, "Name: %31s", name) == 1 && !strcmp(name, "ferrule-helper"))
            count = number_in(path, "voluntary_ctxt_switches: %ld");
        if (status)
            fclose(status);
    }
    closedir(tasks);
    return count;
}

/* Ends only once the helper has slept through half a second. */
static void see_it_rest(void)
{
    for (long before = -2, now; (now = helper_sleeps()) != before; before = now)
        usleep(500000);
    CHECK(helper_sleeps() >= 0, "there is no helper thread");
}

static void windows(bool rests)
{
    uint64_t *memory = make_words(WORDS, rank + 1), *got = make_words(WORDS, 0), one = 1, old;
    MPI_Win window;
    MPI_Win_create(memory, WORDS * sizeof *memory, sizeof *memory, MPI_INFO_NULL, WORLD, &window);
    if (rests)
        see_it_rest();
    meet();
    for (int target = 1; rank == 0 && target < ranks; target++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window);
        MPI_Get(got, WORDS, MPI_UINT64_T, target, 0, WORDS, MPI_UINT64_T, window);
        MPI_Win_flush(target, window);
        check_words(got, WORDS, target + 1);
        for (int i = 0; i < 10; i++, nap()) {
            MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, target, 0, MPI_SUM, window);
            MPI_Win_flush(target, window);
            CHECK(old == word_of(target + 1, 0) + i, "a wrong count");
        }
        MPI_Win_unlock(target, window);
    }
    meet();
    /* A rank that only polls its own memory serves its peers. */
    uint64_t last = word_of(1, 1);
    MPI_Win_lock_all(0, window);
    if (rank == 1)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, 0, 1, 1, MPI_UINT64_T, MPI_SUM, window);
    for (MPI_Request request; rank == 0 && last == word_of(1, 1); MPI_Wait(&request, MPI_STATUS_IGNORE))
        MPI_Rget_accumulate(NULL, 0, MPI_UINT64_T, &last, 1, MPI_UINT64_T, 0, 1, 1, MPI_UINT64_T, MPI_NO_OP,
                            window, &request);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(memory), free(got);
}

int main(int argc, char **argv)
{
    int level;
    MPI_Init_thread(NULL, NULL, argc > 2 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    learn_place(WORLD);
    CHECK(helper_sleeps() < 0, "the helper started before it was needed");
    if (!strcmp(argv[1], "all") || !strcmp(argv[1], "connected")) {
        if (*argv[1] == 'c')
            trade(WORLD, next, prev, 1), trade(WORLD, prev, next, 1);
        messages(), cancel(), collectives(), windows(false);
    } else if (!strcmp(argv[1], "rest")) {
        messages(), see_it_rest(), windows(true);
    } else {
        uint64_t *words = make_words(WORDS, 0);
        MPI_Request request;
        MPI_Irecv(words, WORDS, MPI_UINT64_T, prev, 0, WORLD, &request);
        MPI_Cancel(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD), trade(WORLD, next, prev, WORDS);
        CHECK(helper_sleeps() < 0, "there is a helper thread");
    }
    return finish();
}
