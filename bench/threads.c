/* Two ranks under MPI_THREAD_MULTIPLE.
 *   thread1_lat_N, thread1_mmsgs_N   p2p.c's figures, with one thread a rank
 *   thread2_lat_N, thread2_mmsgs_N   with two, each pair on its own communicator; the rate is their sum
 * Two threads that have to share a core yield it while they wait; else the figure would be the
 * scheduler's time slice. */
#include "measure.h"
#include <pthread.h>

struct lane { MPI_Comm comm; char *in; int size, window, echoed; long n; };
static MPI_Comm comms[2];
static int share_a_core;

static void wait_all(int count, MPI_Request *requests) {
    int done = 0;
    if (!share_a_core) MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    else while (MPI_Testall(count, requests, &done, MPI_STATUSES_IGNORE), !done) sched_yield();
}

static void transfer(struct lane *lane, int sender, int count, int size) {
    MPI_Request r[WINDOW];
    for (int w = 0; w < count; w++) {
        if (rank == sender) MPI_Isend(out, size, MPI_BYTE, peer, 1, lane->comm, r + w);
        else MPI_Irecv(lane->in + (size_t)w * size, size, MPI_BYTE, peer, 1, lane->comm, r + w);
    }
    wait_all(count, r);
}

static void *drive(void *argument) {
    struct lane *lane = argument;
    for (long i = 0; i < lane->n; i++) {
        transfer(lane, 0, lane->window, lane->size);
        transfer(lane, 1, 1, lane->echoed);
    }
    return NULL;
}

static void drive_both(int size, long n, int window, int echoed) {
    struct lane first = {comms[0], in, size, window, echoed, n}, second = first;
    pthread_t thread;
    second.comm = comms[1], second.in += (size_t)window * size;
    require(!pthread_create(&thread, NULL, drive, &second), "cannot start a thread");
    drive(&first);
    pthread_join(thread, NULL);
}

static void two_pingpongs(int size, long n) { drive_both(size, n, 1, size); }
static void two_streams(int size, long n) { drive_both(size, n, WINDOW, 0); }

static double one_latency(int size) {
    double time = one_way(pingpong, size);
    verify(size, 1);
    return time;
}

static double two_latency(int size) {
    double time = one_way(two_pingpongs, size);
    verify(size, 2);
    return time;
}

static double two_rate(int size) {
    double rate = 2 * WINDOW / seconds(two_streams, size) / 1e6;
    verify(size, 2 * WINDOW);
    return rate;
}

int main(int argc, char **argv) {
    const struct family families[] = {
        {"thread1_lat", one_latency, 1, 1}, {"thread1_mmsgs", message_rate, 1, WINDOW},
        {"thread2_lat", two_latency, 1, 2}, {"thread2_mmsgs", two_rate, 1, 2 * WINDOW}, {0}};
    cpu_set_t cpus;
    join(argc, argv, MPI_THREAD_MULTIPLE);
    share_a_core = !sched_getaffinity(0, sizeof cpus, &cpus) && CPU_COUNT(&cpus) < 2;
    for (int i = 0; i < 2; i++) MPI_Comm_dup(MPI_COMM_WORLD, comms + i);
    measure(argc, argv, families, NULL);
    return MPI_Finalize();
}
