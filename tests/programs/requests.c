/* What a program may do with a request or its communicator before it is complete, on two ranks. */
#include "program.h"

enum { MANY = 40 };

static void receive_word(MPI_Comm comm, int tag, int wanted)
{
    int got = -1;
    MPI_Recv(&got, 1, MPI_INT, next, tag, comm, MPI_STATUS_IGNORE);
    CHECK(got == wanted, "got %d in place of %d", got, wanted);
}

static void freed_receives_still_take_their_messages(void)
{
    int got[MANY];
    for (int i = 0; i < MANY; i++) {
        MPI_Request request;
        MPI_Irecv(got + i, 1, MPI_INT, next, 1, WORLD, &request);
        MPI_Request_free(&request);
        CHECK(request == MPI_REQUEST_NULL, "a freed handle is not null");
    }
    MPI_Barrier(WORLD);
    for (int i = 0; i <= MANY; i++)
        MPI_Send(&i, 1, MPI_INT, next, 1, WORLD);
    receive_word(WORLD, 1, MANY);
    for (int i = 0; i < MANY; i++)
        CHECK(got[i] == i, "freed receive %d holds %d", i, got[i]);
}

/* Were rank 0's context free, the newer communicator could get it, and its message the receive. */
static void a_receive_keeps_its_freed_communicator(void)
{
    MPI_Comm older, newer;
    MPI_Request request;
    int got = -1, words[] = {10, 20};
    MPI_Comm_dup(WORLD, &older);
    if (rank == 0) {
        MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 2, older, &request);
        MPI_Comm_free(&older);
    }
    MPI_Comm_dup(MPI_COMM_SELF, &newer);
    MPI_Sendrecv(words + 1, 1, MPI_INT, 0, 2, words + 1, 0, MPI_INT, MPI_PROC_NULL, 0, newer,
                 MPI_STATUS_IGNORE);
    MPI_Recv(words + 1, 1, MPI_INT, 0, 2, newer, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(got == words[0], "the older communicator gave %d", got);
    } else {
        MPI_Send(words, 1, MPI_INT, 0, 2, older);
        MPI_Comm_free(&older);
    }
    MPI_Comm_free(&newer);
}

static void fortran_handles_lead_back_and_each_request_ends_once(void)
{
    MPI_Request requests[2 * MANY];
    int sent[MANY], got[MANY], ends[2 * MANY] = {0}, index;
    for (int i = 0; i < MANY; i++) {
        sent[i] = i;
        MPI_Irecv(got + i, 1, MPI_INT, next, 3, WORLD, requests + i);
        MPI_Isend(sent + i, 1, MPI_INT, next, 3, WORLD, requests + MANY + i);
    }
    for (int i = 0; i < 2 * MANY; i++)
        CHECK(MPI_Request_f2c(MPI_Request_c2f(requests[i])) == requests[i], "handle %d", i);
    MPI_Cancel(requests + MANY);
    for (int i = 0; i < 2 * MANY; i++) {
        MPI_Status status;
        int cancelled;
        MPI_Waitany(2 * MANY, requests, &index, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(index != MPI_UNDEFINED && !ends[index]++ && !cancelled, "request %d", index);
    }
    CHECK(!memcmp(sent, got, sizeof got), "the messages are out of order");
}

static void an_error_goes_to_the_communicators_handler(void)
{
    MPI_Comm comm;
    MPI_Request request;
    int words[2] = {0}, class;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Send(words, 2, MPI_INT, next, 4, comm);
    MPI_Irecv(words, 1, MPI_INT, next, 4, comm, &request);
    MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_TRUNCATE, "a truncated receive gave error class %d", class);

    /* The failed request is used again, and has to outlast the failure of its neighbour. */
    MPI_Request pair[2];
    MPI_Status statuses[2];
    int late = -1, over = 0, indices[2];
    MPI_Irecv(&late, 1, MPI_INT, next, 5, comm, pair);
    MPI_Irecv(words, 1, MPI_INT, next, 4, comm, pair + 1);
    MPI_Send((int[2]){0}, 2, MPI_INT, next, 4, comm);
    MPI_Error_class(MPI_Waitsome(2, pair, &over, indices, statuses), &class);
    CHECK(class != MPI_SUCCESS && over == 1, "%d requests ended, with error class %d", over, class);
    CHECK(pair[0] != MPI_REQUEST_NULL, "a pending request was freed");
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, next, 5, comm);
    MPI_Wait(pair, MPI_STATUS_IGNORE);
    CHECK(late == next, "the pending receive holds %d", late);
    MPI_Comm_free(&comm);
}

/* Rank 1 sends only after a collective whose rounds rank 0 must start from within its receive. */
static void a_blocking_receive_drives_collectives(void)
{
    MPI_Request request;
    enum { WORDS = 100000 };
    uint64_t *words = make_words(WORDS, 1);
    MPI_Iallreduce(MPI_IN_PLACE, words, WORDS, MPI_UINT64_T, MPI_BOR, WORLD, &request);
    if (rank == 0)
        receive_word(WORLD, 5, 1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1)
        MPI_Send(&rank, 1, MPI_INT, 0, 5, WORLD);
    check_words(words, WORDS, 1);
    free(words);
}

int main(void)
{
    start();
    for (int round = 0; round < 3; round++) {
        freed_receives_still_take_their_messages();
        a_receive_keeps_its_freed_communicator();
        fortran_handles_lead_back_and_each_request_ends_once();
        an_error_goes_to_the_communicators_handler();
        a_blocking_receive_drives_collectives();
    }
    return finish();
}
