/* Sends a message of 1 TiB, which is one MiB over and over. */
#include "program.h"

int main(void)
{
    enum { MIB = 1 << 20 };
    MPI_Datatype repeated;
    start();
    MPI_Type_vector(MIB, MIB, 0, MPI_BYTE, &repeated);
    MPI_Type_commit(&repeated);
    if (rank == 0)
        MPI_Send(make_words(MIB / 8, 0), 1, repeated, next, 0, WORLD);
    MPI_Barrier(WORLD);
    return finish();
}
