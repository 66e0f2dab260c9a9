/* Sessions end with no fence and may raise the thread level of a process that is already running:
 * threads start in a second session, and a buffered message is received after its sender is done. */
#include "program.h"

#include <pthread.h>

enum { THREADS = 4, BUFFERED_WORDS = 100000 };

static MPI_Comm open_world(MPI_Session *session, const char *level, const char *tag)
{
    MPI_Info info;
    MPI_Group group;
    MPI_Comm comm;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", level);
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, session);
    MPI_Info_free(&info);
    MPI_Group_from_session_pset(*session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, tag, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}

/* Without blocking calls, for which pml/ob1 shares one request among a session's threads. */
static void *talk(void *comm)
{
    for (int round = 0; round < 300; round++) {
        int count = 1 + round % 7 * 300;
        uint64_t *out = make_words(count, rank + 1), *in = make_words(count, 0);
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Irecv(in, count, MPI_UINT64_T, prev, 0, *(MPI_Comm *)comm, requests);
        MPI_Isend(out, count, MPI_UINT64_T, next, 0, *(MPI_Comm *)comm, requests + 1);
        MPI_Waitall(2, requests, statuses);
        check_words(in, count, prev + 1);
        free(out);
        free(in);
    }
    return NULL;
}

static void talk_in_threads(MPI_Comm comm)
{
    MPI_Comm copies[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(comm, copies + i);
    for (int i = 0; i < THREADS; i++)
        pthread_create(threads + i, NULL, talk, copies + i);
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(copies + i);
}

static void leave_a_buffered_message(MPI_Comm comm)
{
    uint64_t *words = make_words(BUFFERED_WORDS, rank == 0);
    int size = BUFFERED_WORDS * sizeof *words + MPI_BSEND_OVERHEAD;
    if (rank == 0) {
        MPI_Request request;
        void *space = malloc(size);
        MPI_Buffer_attach(space, size);
        MPI_Bsend_init(words, BUFFERED_WORDS, MPI_UINT64_T, 1, 1, comm, &request);
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Request_free(&request);
        MPI_Buffer_detach(&space, &size);
        free(space);
    } else if (rank == 1) {
        sleep(1);
        MPI_Recv(words, BUFFERED_WORDS, MPI_UINT64_T, 0, 1, comm, MPI_STATUS_IGNORE);
        check_words(words, BUFFERED_WORDS, 1);
    }
    free(words);
}

int main(void)
{
    MPI_Session first, second;
    MPI_Comm one = open_world(&first, "MPI_THREAD_SINGLE", "first");
    learn_place(one);
    talk(&one);
    MPI_Comm two = open_world(&second, "MPI_THREAD_MULTIPLE", "second");
    talk_in_threads(two);
    leave_a_buffered_message(two);
    MPI_Comm_free(&one);
    MPI_Comm_free(&two);
    MPI_Session_finalize(&first);
    MPI_Session_finalize(&second);
    if (rank == 0)
        puts("passed");
    return 0;
}
