/* Two ranks of one host that sleep until they are asked for a figure, so that several jobs can take
 * short turns in an emulated guest. x86-64 only, as it counts instructions by single-stepping.
 *
 *   guest ASK ANSWER    rank 0 reads letters from the pipe ASK, and answers each with a line of
 *                       "name value" pairs: l for latency, b for bandwidth, i for instructions.
 *                       It ends at q. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <x86intrin.h>

/* STRIDE is prime, so that the samples meet work that is done for every so many messages. */
enum { SAMPLES = 64, STRIDE = 7, MOST_STEPS = 1 << 20 };
enum { PAGE = 4096, MIB = 1 << 20, IN_FLIGHT = 4, TRIPS = 200 };
#define NEED(condition) ((condition) ? 0 : (perror(#condition), MPI_Abort(MPI_COMM_WORLD, 1)))

static int rank;
static int streamed;
static char *out, *in;
static FILE *answers;
static struct { sem_t asked; int letter; atomic_int sent, resting; } *shared;

static void move(int sender)
{
    if (rank == sender)
        MPI_Send(out, 8, MPI_BYTE, 1 - rank, 1, MPI_COMM_WORLD);
    else
        MPI_Recv(in, 8, MPI_BYTE, 1 - rank, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void round_trips(int count)
{
    for (int i = 0; i < 2 * count; i++)
        move(i % 2);
}

/* Half a round trip, in microseconds. */
static void latency(void)
{
    double start = MPI_Wtime();
    round_trips(TRIPS);
    fprintf(answers, "lat_8 %.1f", (MPI_Wtime() - start) / (2 * TRIPS) * 1e6);
}

static void stream(void)
{
    MPI_Request requests[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++) {
        if (rank == 0)
            MPI_Isend(out, MIB, MPI_BYTE, 1, 2, MPI_COMM_WORLD, requests + i);
        else
            MPI_Irecv(in + i * MIB, MIB, MPI_BYTE, 0, 2, MPI_COMM_WORLD, requests + i);
    }
    MPI_Waitall(IN_FLIGHT, requests, MPI_STATUSES_IGNORE);
    move(1);
}

/* The first stream lets a window grow again after the pause. */
static void bandwidth(void)
{
    stream();
    double start = MPI_Wtime();
    stream();
    fprintf(answers, "mbytes_%d %.1f", MIB, IN_FLIGHT * MIB / (MPI_Wtime() - start) / 1e6);
    streamed = 1;
}

static void *steps[MOST_STEPS];
static volatile int stepped;

static void on_step(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)context;
    NEED(stepped < MOST_STEPS);
    steps[stepped++] = info->si_addr;
}

/* The flags are pushed, so build with -mno-red-zone. */
static void step_through_move(int sender)
{
    enum { TRAP_FLAG = 0x100 };
    __writeeflags(__readeflags() | TRAP_FLAG);
    move(sender);
    __writeeflags(__readeflags() & ~TRAP_FLAG);
}

/* The mean of user-space instructions to send and to receive 8 bytes, and whose they are. A receive
 * starts after its message was sent, so that no waiting is counted. */
static void instructions(void)
{
    static const struct { const char *name, *file; } owners[] = {
        {"ferrule", "libferrule"}, {"ucx", "ucx"}, {"ucx", "/libuc"}, {"verbs", "librxe"},
        {"libc", "/libc."},        {"libc", "vdso"}, {"open_mpi", ""}};
    enum { OWNERS = sizeof owners / sizeof *owners };
    double counts[OWNERS] = {0};
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    stepped = 0;
    for (int i = 0; i < 2 * SAMPLES * STRIDE; i++) {
        int sender = i % 2;
        while (rank != sender && shared->sent <= i)
            ;
        (rank == 0 && i % STRIDE == 0 ? step_through_move : move)(sender);
        shared->sent += rank == sender;
    }
    Dl_info place;
    for (int i = 0, owner; i < stepped; i++) {
        if (i == 0 || (size_t)steps[i] / PAGE != (size_t)steps[i - 1] / PAGE)
            NEED(dladdr(steps[i], &place));
        for (owner = 0; !strstr(place.dli_fname, owners[owner].file); owner++)
            ;
        counts[owner] += 1.0 / SAMPLES;
    }
    fprintf(answers, "instructions_8 %d", stepped / SAMPLES);
    for (int owner = 0; owner < OWNERS; owner++) {
        if (owner + 1 < OWNERS && !strcmp(owners[owner].name, owners[owner + 1].name))
            counts[owner + 1] += counts[owner];
        else if (counts[owner] > 0)
            fprintf(answers, " instructions_in_%s %.0f", owners[owner].name, counts[owner]);
    }
}

/* Stays in MPI until both ranks are through, since a lost packet waits for its sender. */
static void rest(int turn)
{
    shared->resting++;
    for (int found; shared->resting < 2 * turn;)
        MPI_Iprobe(1 - rank, 3, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    MPI_Aint size;
    MPI_Win window;
    int unit;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    NEED(argc == 3 && (out = malloc(MIB)) && (in = calloc(IN_FLIGHT, MIB)));
    for (int i = 0; i < MIB; i++)
        out[i] = (char)(1 + i % 251);
    MPI_Win_allocate_shared(sizeof *shared, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &shared, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &shared);
    FILE *questions = fopen(rank ? "/dev/null" : argv[1], "r");
    NEED(questions && (answers = fopen(rank ? "/dev/null" : argv[2], "w")));
    if (rank == 0)
        atomic_init(&shared->resting, 0), sem_init(&shared->asked, 1, 0);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int turn = 1;; turn++) {
        if (rank == 0)
            shared->letter = getc(questions), atomic_store(&shared->sent, 0), sem_post(&shared->asked);
        else
            while (sem_wait(&shared->asked))
                ;
        int letter = shared->letter;
        if (letter != 'l' && letter != 'b' && letter != 'i')
            break;
        round_trips(20);
        (letter == 'l' ? latency : letter == 'b' ? bandwidth : instructions)();
        rest(turn);
        fputc('\n', answers), fflush(answers);
    }
    for (int i = 0; rank == 1 && streamed && i < IN_FLIGHT; i++)
        NEED(!memcmp(in + i * MIB, out, MIB));
    MPI_Win_free(&window);
    MPI_Finalize();
    return 0;
}
