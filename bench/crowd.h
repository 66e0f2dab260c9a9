/* For jobs of hundreds of ranks on a few cores. They yield the CPU by themselves, so that
 * mpi_yield_when_idle can be off for every number of ranks. */
#include "board.h"
#include <sys/prctl.h>

static atomic_long *arrivals;

static inline void await(MPI_Request *request) {
    int done;
    while (MPI_Test(request, &done, MPI_STATUS_IGNORE), !done) sched_yield();
}

static inline void probes(int size, long n) {
    int found;
    (void)size;
    while (n--) MPI_Iprobe(peer & 1, 99, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

/* A barrier that sends nothing, but keeps the transport going for those still on their way. */
static inline void meet(void) {
    static long meetings;
    ++*arrivals;
    meetings++;
    while (*arrivals < meetings * ranks) probes(0, 1), usleep(1000);
}

/* Pss divides each page among the processes that have touched it. Linux 5.3 breaks it down. */
static inline double share_of(const char *field) { return kibibytes("/proc/self/smaps_rollup", field); }

/* Ranks wait for each other in MPI_Init in naps of 100 microseconds. Hundreds of them on a few cores
 * would starve the mpirun that they wait for, so each rank of the job lengthens a nap by 0.1 ms. */
static inline void lengthen_naps(void) {
    const char *size = getenv("OMPI_COMM_WORLD_SIZE");
    if (size) prctl(PR_SET_TIMERSLACK, 100000 * atol(size));
}
