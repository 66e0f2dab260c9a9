/* session TIMES: MPI-4 sessions, with no MPI_Init: one, and then two that overlap. Once both have
 * ended, MPI is started again, TIMES in all. A rank that hangs in such a start leaves the file
 * `stuck`, and fails. Files `entered.N.RANK` and `released.N.RANK` record the launcher's fences. */
#include "program.h"

#include <dlfcn.h>
#include <signal.h>

#if MPI_VERSION < 4 && OMPI_MAJOR_VERSION < 5
#error "sessions need Open MPI 5"
#endif

enum { LONGEST_START = 20 };

static void give_up(int number)
{
    close(creat("stuck", 0600));
    _exit(128 + number);
}

typedef void Release(int status, void *data);
typedef int Fence(const void *, size_t, const void *, size_t, Release *, void *);

static int fences;
static Release *release;

static void record(const char *event)
{
    char path[64];
    snprintf(path, sizeof path, "%s.%d.%s", event, fences, getenv("PMIX_RANK"));
    close(creat(path, 0600));
}

static void released(int status, void *data)
{
    record("released");
    release(status, data);
}

/* Takes the place of the library's, which Open MPI calls for one fence at a time. */
int PMIx_Fence_nb(const void *procs, size_t count, const void *info, size_t info_count,
                  Release *callback, void *data)
{
    Fence *real = (Fence *)dlsym(RTLD_NEXT, "PMIx_Fence_nb");
    fences++;
    release = callback;
    record("entered");
    return real(procs, count, info, info_count, released, data);
}

static MPI_Comm open_world(MPI_Session *session, const char *tag)
{
    MPI_Group group;
    MPI_Comm comm;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, session);
    alarm(0);
    MPI_Group_from_session_pset(*session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}

static void talk(MPI_Comm comm)
{
    learn_place(comm);
    for (int words = 1; words < 1000000; words *= 50)
        trade(comm, next, prev, words);
    MPI_Barrier(comm);
}

static void overlap(void)
{
    MPI_Session first, second;
    MPI_Comm one = open_world(&first, "first");
    talk(one);
    MPI_Comm two = open_world(&second, "second");
    talk(two);
    talk(one);
    MPI_Comm_free(&one);
    MPI_Session_finalize(&first);
    talk(two);
    MPI_Comm_free(&two);
    MPI_Session_finalize(&second);
}

static void nap(void)
{
    usleep(1000);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2, "needs a number");
    for (int i = 0; i < atoi(argv[1]); i++) {
        /* PMIx drops a rank that disconnects from any fence that is open on its host, also from
         * that of a neighbour's next start. The ranks' fences are then out of step for good. */
        if (i > 0) {
            meet_by_files(i, ranks, nap);
            signal(SIGALRM, give_up);
            alarm(LONGEST_START);
        }
        overlap();
        CHECK(!shared_mappings(), "%d segments outlive MPI", shared_mappings());
    }
    CHECK(fences >= atoi(argv[1]), "only %d fences were seen", fences);
    if (rank == 0)
        puts("passed");
    return 0;
}
