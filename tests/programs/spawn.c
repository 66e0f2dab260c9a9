/* spawn TIMES: spawns a job of two ranks, trades with it, connects to it again through a port, and
 * lets it go, TIMES over. Descriptors and mappings of shared memory must not pile up. */
#include "program.h"

enum { CHILDREN = 2 };

static void trade_with_all(MPI_Comm inter, bool parent)
{
    MPI_Comm both;
    int me, size;
    MPI_Intercomm_merge(inter, !parent, &both);
    MPI_Comm_rank(both, &me);
    MPI_Comm_size(both, &size);
    for (int step = 1; step < size; step++)
        for (int words = 1; words < 100000; words *= 300)
            trade(both, (me + step) % size, (me + size - step) % size, words);
    MPI_Comm_free(&both);
}

static void meet(MPI_Comm inter, bool parent)
{
    char port[MPI_MAX_PORT_NAME] = "";
    MPI_Comm again;
    trade_with_all(inter, parent);
    if (parent && rank == 0) {
        MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Send(port, sizeof port, MPI_CHAR, 0, 0, inter);
    } else if (rank == 0) {
        MPI_Recv(port, sizeof port, MPI_CHAR, 0, 0, inter, MPI_STATUS_IGNORE);
    }
    (parent ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, WORLD, &again);
    trade_with_all(again, parent);
    MPI_Comm_disconnect(&again);
    if (parent && rank == 0)
        MPI_Close_port(port);
    MPI_Comm_disconnect(&inter);
}

static void spawn_child(char *program)
{
    /* mpirun starts the children, so they lack what was set for the ranks alone. */
    char setting[4096];
    const char *name = "OMPI_MCA_mca_base_component_path", *path = getenv(name);
    snprintf(setting, sizeof setting, "%s=%s", name, path ? path : "SYSTEM_DEFAULT");
    MPI_Comm inter;
    MPI_Comm_spawn("env", (char *[]){setting, program, NULL}, CHILDREN, MPI_INFO_NULL, 0, WORLD,
                   &inter, MPI_ERRCODES_IGNORE);
    meet(inter, true);
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    start();
    MPI_Comm_get_parent(&parent);
    if (parent != MPI_COMM_NULL) {
        meet(parent, false);
        return MPI_Finalize();
    }

    CHECK(argc == 2, "needs a number");
    spawn_child(argv[0]);
    trade(WORLD, next, prev, 1);
    /* The last two jobs may not have exited yet, and both sides may have dialled. */
    int descriptors = open_descriptors() + 4 * CHILDREN, mappings = shared_mappings() + 2 * CHILDREN;
    for (int i = 1; i < atoi(argv[1]); i++)
        spawn_child(argv[0]);
    CHECK(open_descriptors() <= descriptors, "%d descriptors are open", open_descriptors());
    CHECK(shared_mappings() <= mappings, "%d segments are mapped", shared_mappings());
    return finish();
}
