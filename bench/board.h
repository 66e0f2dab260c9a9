/* A counter that all ranks share outside MPI, so that they can wait for each other without polling
 * the transport. It is a file in the working directory, so the ranks have to share a kernel. */
#include <stdatomic.h>
#include <sys/mman.h>

static inline atomic_long *open_board(void) {
    int file = open("board", O_RDWR | O_CREAT, 0600);
    require(file >= 0 && !ftruncate(file, sizeof(atomic_long)), "cannot make the file `board`");
    atomic_long *board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(board != MAP_FAILED, "cannot map the file `board`");
    close(file);
    return board;
}
