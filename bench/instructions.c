/* Under `valgrind --tool=callgrind --instr-atstart=no --collect-atstart=no`, collects the cost of
 * MPI_Send and MPI_Recv for 8-byte messages, and prints how many there were. A rank calls MPI_Recv
 * only once the message has been sent, so that no waiting is counted. */
#include "measure.h"
#include "board.h"
#include <valgrind/callgrind.h>

enum { WARM_UP = 200, MESSAGES = 1000 };

int main(int argc, char **argv) {
    join(argc, argv, MPI_THREAD_SINGLE);
    atomic_long *sent = open_board();
    out = patterned(8), in = zeroed(8);
    pingpong(8, WARM_UP);
    CALLGRIND_START_INSTRUMENTATION;
    for (long i = 0; i < MESSAGES; i++) {
        int sending = i % 2 == rank;
        while (!sending && *sent <= i) usleep(20);
        CALLGRIND_TOGGLE_COLLECT;
        if (sending) MPI_Send(out, 8, MPI_BYTE, peer, 1, MPI_COMM_WORLD);
        else MPI_Recv(in, 8, MPI_BYTE, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CALLGRIND_TOGGLE_COLLECT;
        if (sending) ++*sent;
    }
    verify(8, 1);
    if (rank == 0) printf("messages %d\n", MESSAGES), unlink("board");
    return MPI_Finalize();
}
