/* One window on MPI_COMM_WORLD, which not every MPI can make between hosts. */
enum flavour { CREATE, ALLOCATE };
static MPI_Win window;

/* `memory` is given for CREATE, and returned for ALLOCATE. */
static int open_window(enum flavour flavour, MPI_Aint size, char **memory) {
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int error = flavour == CREATE ? MPI_Win_create(*memory, size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window)
                                  : MPI_Win_allocate(size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, memory, &window);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_ARE_FATAL);
    return error == MPI_SUCCESS;
}
