/* Ordinary programs in which a transport's cost can grow out of bounds. Two ranks.
 *   put_memory_N   MiB by which one MPI_Put of N doubles to every second place raises the origin's peak
 *   flood_N        microseconds a message, for N small MPI_Isend and one MPI_Waitall; left out
 *                  if a shorter burst takes over 10 already
 *   held_N         microseconds for a step of two short MPI_Send, N microseconds of work and a sum
 *   wildcard_N     microseconds to probe another communicator for any source, and to receive one of
 *                  N waiting messages
 *   cancel_N       microseconds a receive, to cancel N equal ones, newest first
 *   finalize_N     milliseconds in MPI_Finalize with N sends of 20 kB that nobody receives; it comes last */
#include "measure.h"
#include "window.h"

enum { STEPS = 100, UNRECEIVED = 20000 };

static MPI_Request *requests(int count) { return (MPI_Request *)zeroed(count * sizeof(MPI_Request)); }

static double together(void) { return MPI_Barrier(MPI_COMM_WORLD), MPI_Wtime(); }

static double put_memory(int count) {
    double *data = (double *)out, *places = (double *)in;
    MPI_Datatype strided;
    for (int i = 0; i < count; i++) data[i] = i, places[2 * i] = places[2 * i + 1] = -1;
    if (!open_window(CREATE, 2 * count * sizeof *places, &in)) return UNSUPPORTED;
    MPI_Type_vector(count, 1, 2, MPI_DOUBLE, &strided), MPI_Type_commit(&strided);
    MPI_Win_fence(0, window);
    FILE *peak = fopen("/proc/self/clear_refs", "w");
    require(peak && fputs("5", peak) >= 0 && !fclose(peak), "cannot reset the peak of resident memory");
    double before = kibibytes("/proc/self/status", "VmHWM:");
    if (rank == 0) MPI_Put(data, count, MPI_DOUBLE, 1, 0, 1, strided, window);
    MPI_Win_fence(0, window);
    double after = kibibytes("/proc/self/status", "VmHWM:");
    for (int i = 0; rank == 1 && i < count; i++) require(places[2 * i] == i && places[2 * i + 1] == -1, "wrong data");
    MPI_Win_free(&window), MPI_Type_free(&strided);
    return (after - before) / 1024;
}

/* Starts sends of the numbers below `count`. */
static void send_numbers(int count, MPI_Comm comm, MPI_Request *r) {
    long *numbers = (long *)out;
    for (int i = 0; i < count; i++) numbers[i] = i, MPI_Isend(numbers + i, 1, MPI_LONG, peer, 1, comm, r + i);
}

static void receive_number(long expected, MPI_Comm comm) {
    long number;
    MPI_Recv(&number, 1, MPI_LONG, peer, 1, comm, MPI_STATUS_IGNORE);
    require(number == expected, "wrong data");
}

static double burst(int count) {
    MPI_Request *r = requests(count);
    double start = together();
    if (rank == 0) send_numbers(count, MPI_COMM_WORLD, r), MPI_Waitall(count, r, MPI_STATUSES_IGNORE);
    for (int i = 0; rank == 1 && i < count; i++) receive_number(i, MPI_COMM_WORLD);
    double time = together() - start;
    MPI_Bcast(&time, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD), free(r);
    return time;
}

/* Shorter bursts come first, to spare a transport whose time grows with the square some minutes. */
static double flood(int count) {
    for (int part = count / 64; part > 0 && part <= count / 4; part *= 4) {
        double time = burst(part);
        if (time > 0.2 && time > part * 10e-6) return UNSUPPORTED;
    }
    return burst(count) / count * 1e6;
}

static double held(int work) {
    double start = together();
    for (long step = 0; step < STEPS; step++) {
        long sum = step;
        for (int i = 0; i < 2; i++) {
            if (rank == 0) MPI_Send(&step, 1, MPI_LONG, peer, 1, MPI_COMM_WORLD);
            else receive_number(step, MPI_COMM_WORLD);
        }
        for (double end = clock_seconds(CLOCK_MONOTONIC) + work * 1e-6; clock_seconds(CLOCK_MONOTONIC) < end;) {}
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    }
    return (together() - start) / STEPS * 1e6;
}

static double wildcard(int count) {
    MPI_Request *r = requests(count);
    MPI_Comm data;
    int found;
    MPI_Comm_dup(MPI_COMM_WORLD, &data);
    /* Messages do not overtake each other, so all have arrived when this last one has. */
    if (rank == 1) send_numbers(count, data, r), MPI_Send(out, 0, MPI_BYTE, peer, 2, data);
    else MPI_Recv(in, 0, MPI_BYTE, peer, 2, data, MPI_STATUS_IGNORE);
    double start = MPI_Wtime();
    for (int i = 0; rank == 0 && i < count; i++) {
        MPI_Iprobe(MPI_ANY_SOURCE, 9, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        receive_number(i, data);
    }
    double time = MPI_Wtime() - start;
    if (rank == 1) MPI_Waitall(count, r, MPI_STATUSES_IGNORE);
    MPI_Comm_free(&data), free(r);
    return time / count * 1e6;
}

static double cancel(int count) {
    MPI_Request *r = requests(count);
    for (int i = 0; i < count; i++) MPI_Irecv(in + i, 1, MPI_BYTE, MPI_ANY_SOURCE, 3, MPI_COMM_WORLD, r + i);
    double start = MPI_Wtime();
    for (int i = count; i--;) {
        MPI_Status status;
        int cancelled;
        MPI_Cancel(r + i), MPI_Wait(r + i, &status), MPI_Test_cancelled(&status, &cancelled);
        require(cancelled, "a receive was not cancelled");
    }
    double time = MPI_Wtime() - start;
    free(r);
    return time / count * 1e6;
}

static double finalize(int count) {
    static char data[UNRECEIVED];
    MPI_Request r;
    together();
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Isend(data, sizeof data, MPI_BYTE, peer, 4, MPI_COMM_WORLD, &r), MPI_Request_free(&r);
    double start = clock_seconds(CLOCK_MONOTONIC);
    MPI_Finalize();
    return (clock_seconds(CLOCK_MONOTONIC) - start) * 1e3;
}

int main(int argc, char **argv) {
    const struct family families[] = {
        {"put_memory", put_memory, 8, 16}, {"flood", flood, 8, 0}, {"held", held, 0, 0}, {"wildcard", wildcard, 8, 0},
        {"cancel", cancel, 0, 1}, {"finalize", finalize, 0, 0}, {0}};
    int ended;
    join(argc, argv, MPI_THREAD_SINGLE);
    for (int i = 2; i < argc - 1; i++) require(!strstr(argv[i], "finalize"), "finalize_N has to be the last figure");
    measure(argc, argv, families, NULL);
    MPI_Finalized(&ended);
    return ended ? 0 : MPI_Finalize();
}
