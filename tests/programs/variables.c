/* Rank 0 prints "NAME=VALUE" for each MPI_T control variable that holds a text, and for each
 * unbound counter with what a few messages added to it. */
#include "program.h"

static void print_parameter(int index)
{
    char name[256];
    int length = sizeof name, none = 0, ignored, count;
    MPI_Datatype type;
    MPI_T_enum choices;
    MPI_T_cvar_handle handle;
    if (MPI_T_cvar_get_info(index, name, &length, &ignored, &type, &choices, NULL, &none, &ignored,
                            &ignored) != MPI_SUCCESS || type != MPI_CHAR)
        return;
    CHECK(MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) == MPI_SUCCESS, "no handle for %.200s", name);
    static char value[1 << 16]; /* Open MPI copies the whole text, whatever `count` says */
    if (MPI_T_cvar_read(handle, value) == MPI_SUCCESS)
        printf("%s=%s\n", name, value);
    MPI_T_cvar_handle_free(&handle);
}

struct counter {
    char name[256];
    MPI_T_pvar_handle handle;
};

static bool open_counter(MPI_T_pvar_session session, int index, struct counter *counter)
{
    int length = sizeof counter->name, none = 0, ignored, class, bound, count;
    MPI_Datatype type;
    MPI_T_enum choices;
    return !MPI_T_pvar_get_info(index, counter->name, &length, &ignored, &class, &type, &choices,
                                NULL, &none, &bound, &ignored, &ignored, &ignored) &&
           class == MPI_T_PVAR_CLASS_COUNTER && type == MPI_UNSIGNED_LONG_LONG &&
           bound == MPI_T_BIND_NO_OBJECT &&
           !MPI_T_pvar_handle_alloc(session, index, NULL, &counter->handle, &count) && count == 1;
}

int main(void)
{
    int provided, parameters, known, opened = 0;
    MPI_T_pvar_session session;
    start();
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    MPI_T_cvar_get_num(&parameters);
    MPI_T_pvar_get_num(&known);
    struct counter *counters = calloc(known, sizeof *counters);
    for (int index = 0; index < known; index++)
        opened += open_counter(session, index, counters + opened);

    trade(WORLD, next, prev, 1);
    trade(WORLD, next, prev, 100000);

    for (int index = 0; rank == 0 && index < parameters; index++)
        print_parameter(index);
    for (int i = 0; rank == 0 && i < opened; i++) {
        unsigned long long value;
        if (!MPI_T_pvar_read(session, counters[i].handle, &value))
            printf("%s=%llu\n", counters[i].name, value);
    }
    free(counters);
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    return finish();
}
