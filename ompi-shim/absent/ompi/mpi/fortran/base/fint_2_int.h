/* ompi/op/op.h includes a header of this name, which installations of Open MPI leave out. */
#define OMPI_INT_2_FINT(value) ((MPI_Fint)(value))
