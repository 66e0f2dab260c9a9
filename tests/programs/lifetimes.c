/* Objects that the program frees while MPI still needs them. The argument names the case. */
#include "program.h"

#include <pthread.h>

enum { WORDS = 50000 };

static MPI_Comm duplicate(void)
{
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    return comm;
}

static MPI_Datatype every_other(int count)
{
    MPI_Datatype type;
    MPI_Type_vector(count, 1, 2, MPI_UINT64_T, &type);
    MPI_Type_commit(&type);
    return type;
}

/* Rank 1 frees the communicator and the datatype as early as it may, then receives. */
static void receive_after_freeing(int way, int count)
{
    MPI_Comm comm = duplicate();
    MPI_Datatype type = every_other(count);
    uint64_t *words = make_words(2 * count, rank + 1);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Message message;
    if (rank == 0)
        MPI_Isend(words, 1, type, 1, 1, comm, &request);
    else if (way < 2)
        MPI_Mprobe(0, 1, comm, &message, MPI_STATUS_IGNORE);
    else
        (way == 2 ? MPI_Irecv : MPI_Recv_init)(words, 1, type, 0, 1, comm, &request);
    MPI_Comm_free(&comm);
    if (rank == 1 && way == 0)
        MPI_Mrecv(words, 1, type, &message, MPI_STATUS_IGNORE);
    if (rank == 1 && way == 1)
        MPI_Imrecv(words, 1, type, &message, &request);
    MPI_Type_free(&type);
    if (rank == 1 && way == 3)
        MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (request != MPI_REQUEST_NULL)
        MPI_Request_free(&request);
    for (int i = 0; i < 2 * count; i++)
        CHECK(words[i] == word_of(i % 2 ? rank + 1 : 1, i), "way %d: word %d is wrong", way, i);
    free(words);
}

/* A message that nobody receives is sent after its receiver has freed the communicator. */
static void send_late(int round)
{
    MPI_Comm comm = duplicate();
    int value = -1;
    if (rank == 1)
        MPI_Comm_free(&comm);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Send(&value, 1, MPI_INT, 1, 1, comm);
        MPI_Comm_free(&comm);
    }
    comm = duplicate();
    if (rank == 0)
        MPI_Send(&round, 1, MPI_INT, 1, 1, comm);
    else
        MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
    CHECK(rank == 0 || value == round, "got the message of a communicator that was freed");
    MPI_Comm_free(&comm);
}

static void error_field(void)
{
    MPI_Status status = {.MPI_ERROR = 4242};
    int value = 0;
    if (rank == 0)
        MPI_Send(&value, 1, MPI_INT, 1, 1, WORLD);
    else
        MPI_Recv(&value, 1, MPI_INT, 0, 1, WORLD, &status);
    CHECK(status.MPI_ERROR == 4242, "MPI_Recv wrote MPI_ERROR");
}

static void *broadcast(void *comm)
{
    for (int round = 0; round < 500; round++) {
        int value = rank == 0 ? round : -1;
        MPI_Bcast(&value, 1, MPI_INT, 0, *(MPI_Comm *)comm);
        CHECK(value == round, "broadcast %d gave %d", round, value);
    }
    return NULL;
}

static void broadcast_in_threads(void)
{
    pthread_t threads[3];
    MPI_Comm comms[3];
    for (int i = 0; i < 3; i++)
        comms[i] = duplicate();
    for (int i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, broadcast, &comms[i]);
    for (int i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    int threads = !strcmp(name, "threads"), provided;
    MPI_Init_thread(NULL, NULL, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    learn_place(WORLD);
    if (threads)
        broadcast_in_threads();
    else if (!strcmp(name, "freed"))
        for (int round = 0; round < 24; round++)
            receive_after_freeing(round % 4, round / 4 % 2 ? WORDS : 3);
    else if (!strcmp(name, "late"))
        for (int round = 0; round < 20; round++)
            send_late(round);
    else
        error_field();
    return finish();
}
