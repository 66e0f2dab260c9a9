/* meeting accept|connect: one of two jobs that meet through the port named in the file "port". */
#include "program.h"

int main(int argc, char **argv)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm other;
    FILE *file;
    start();
    bool accepts = argc > 1 && !strcmp(argv[1], "accept");
    if (accepts) {
        MPI_Open_port(MPI_INFO_NULL, port);
        file = fopen("port.new", "w");
        CHECK(file && fputs(port, file) > 0 && !fclose(file) && !rename("port.new", "port"),
              "cannot write the port");
    } else {
        while (!(file = fopen("port", "r")))
            usleep(10000);
        CHECK(fgets(port, sizeof port, file), "cannot read the port");
    }
    (accepts ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, WORLD, &other);
    trade(other, 0, 0, 100000);
    MPI_Comm_disconnect(&other);
    return finish();
}
