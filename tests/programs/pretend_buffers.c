/* A library to preload. It gives MPI two in three of a program's buffers as memory of the pretend
 * device, in every call that moves data and reduces none. */
#include <mpi.h>

#include "pretend_device.h"

static void *moved(const void *buffer)
{
    static _Thread_local unsigned turn = 1;
    turn = turn * 1103515245 + 12345;
    bool stays = buffer == MPI_BOTTOM || buffer == MPI_IN_PLACE || (turn >> 16) % 3 == 0;
    return stays ? (void *)buffer : to_device(buffer);
}

#define OUT const void *out, int sent, MPI_Datatype out_type
#define IN void *in, int room, MPI_Datatype in_type
#define TARGET int rank, MPI_Aint at, int count, MPI_Datatype type
#define PEER int peer, int tag, MPI_Comm comm
#define out_ moved(out), sent, out_type
#define in_ moved(in), room, in_type
#define target_ rank, at, count, type
#define peer_ peer, tag, comm
#define WRAP(name, parameters, ...)                                                                \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        return PMPI_##name(__VA_ARGS__);                                                           \
    }
#define SENDS(blocking, started)                                                                   \
    WRAP(blocking, (OUT, PEER), out_, peer_)                                                       \
    WRAP(started, (OUT, PEER, MPI_Request *request), out_, peer_, request)                         \
    WRAP(blocking##_init, (OUT, PEER, MPI_Request *request), out_, peer_, request)

SENDS(Send, Isend)
SENDS(Ssend, Issend)
SENDS(Bsend, Ibsend)
SENDS(Rsend, Irsend)
WRAP(Recv, (IN, PEER, MPI_Status *status), in_, peer_, status)
WRAP(Irecv, (IN, PEER, MPI_Request *request), in_, peer_, request)
WRAP(Recv_init, (IN, PEER, MPI_Request *request), in_, peer_, request)
WRAP(Mrecv, (IN, MPI_Message *message, MPI_Status *status), in_, message, status)
WRAP(Imrecv, (IN, MPI_Message *message, MPI_Request *request), in_, message, request)
WRAP(Sendrecv, (OUT, int to, int out_tag, IN, PEER, MPI_Status *status), out_, to, out_tag, in_,
     peer_, status)
WRAP(Bcast, (IN, int root, MPI_Comm comm), in_, root, comm)
WRAP(Ibcast, (IN, int root, MPI_Comm comm, MPI_Request *request), in_, root, comm, request)
WRAP(Gather, (OUT, IN, int root, MPI_Comm comm), out_, in_, root, comm)
WRAP(Scatter, (OUT, IN, int root, MPI_Comm comm), out_, in_, root, comm)
WRAP(Allgather, (OUT, IN, MPI_Comm comm), out_, in_, comm)
WRAP(Alltoall, (OUT, IN, MPI_Comm comm), out_, in_, comm)
WRAP(Put, (OUT, TARGET, MPI_Win win), out_, target_, win)
WRAP(Get, (IN, TARGET, MPI_Win win), in_, target_, win)
WRAP(Rput, (OUT, TARGET, MPI_Win win, MPI_Request *request), out_, target_, win, request)
WRAP(Rget, (IN, TARGET, MPI_Win win, MPI_Request *request), in_, target_, win, request)
WRAP(Accumulate, (OUT, TARGET, MPI_Op op, MPI_Win win), out_, target_, op, win)
WRAP(Get_accumulate, (OUT, IN, TARGET, MPI_Op op, MPI_Win win), out_, in_, target_, op, win)
WRAP(Fetch_and_op,
     (const void *out, void *in, MPI_Datatype type, int rank, MPI_Aint at, MPI_Op op, MPI_Win win),
     moved(out), moved(in), type, rank, at, op, win)
WRAP(Compare_and_swap,
     (const void *out, const void *expected, void *in, MPI_Datatype type, int rank, MPI_Aint at,
      MPI_Win win),
     moved(out), moved(expected), moved(in), type, rank, at, win)
