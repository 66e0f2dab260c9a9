/* Rank 0 cancels receives while its other threads deliver their messages. A receive that says that
 * it was cancelled must have left its message for the next one. */
#include "program.h"

#include <pthread.h>
#include <stdatomic.h>

enum { POLLERS = 2, GO = 1, DATA, NEVER };

static atomic_bool over;

static void *poll_until_over(void *unused)
{
    for (int found; !over;)
        MPI_Iprobe(1, NEVER, WORLD, &found, MPI_STATUS_IGNORE);
    return unused;
}

static void answer(void)
{
    for (int burst, number = 0;;) {
        MPI_Recv(&burst, 1, MPI_INT, 0, GO, WORLD, MPI_STATUS_IGNORE);
        if (burst == 0)
            return;
        for (; burst > 0; burst--, number++)
            MPI_Send(&number, 1, MPI_INT, 0, DATA, WORLD);
    }
}

/* Posts and cancels receives until one of them was too late to cancel. */
static int receive_reluctantly(void)
{
    int number = -1;
    for (int cancelled = 1; cancelled;) {
        MPI_Request request;
        MPI_Status status;
        MPI_Irecv(&number, 1, MPI_INT, 1, DATA, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled || number == -1, "a cancelled receive took message %d", number);
    }
    return number;
}

static void ask(int count)
{
    pthread_t pollers[POLLERS];
    for (int i = 0; i < POLLERS; i++)
        CHECK(!pthread_create(&pollers[i], NULL, poll_until_over, NULL), "cannot start a thread");
    int burst = 1000;
    for (int due = 0; due < count; due++) {
        if (due % burst == 0)
            MPI_Send(&burst, 1, MPI_INT, 1, GO, WORLD);
        int number = receive_reluctantly();
        CHECK(number == due, "message %d came in place of %d", number, due);
    }
    burst = 0;
    MPI_Send(&burst, 1, MPI_INT, 1, GO, WORLD);
    over = true;
    for (int i = 0; i < POLLERS; i++)
        pthread_join(pollers[i], NULL);
}

/* The argument is the number of messages, in thousands. */
int main(int argc, char **argv)
{
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    learn_place(WORLD);
    CHECK(provided == MPI_THREAD_MULTIPLE && argc == 2, "no threads, or no count");
    if (rank == 0)
        ask(1000 * atoi(argv[1]));
    else if (rank == 1)
        answer();
    return finish();
}
