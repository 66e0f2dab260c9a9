/* counters NAME...: each of these MPI_T variables grows by at least one for each message. */
#include "program.h"

enum { MESSAGES = 50 };

static unsigned long long read_counter(MPI_T_pvar_session session, MPI_T_pvar_handle handle)
{
    unsigned long long value = 0;
    CHECK(MPI_T_pvar_read(session, handle, &value) == MPI_SUCCESS, "MPI_T_pvar_read failed");
    return value;
}

static int index_of(const char *wanted)
{
    int count, ignored;
    MPI_T_pvar_get_num(&count);
    for (int index = 0; index < count; index++) {
        char name[256];
        int length = sizeof name, none = 0;
        MPI_Datatype type;
        MPI_T_enum choices;
        int error = MPI_T_pvar_get_info(index, name, &length, &ignored, &ignored, &type, &choices,
                                        NULL, &none, &ignored, &ignored, &ignored, &ignored);
        if (error == MPI_SUCCESS && !strcmp(name, wanted))
            return index;
    }
    CHECK(false, "there is no MPI_T variable %s", wanted);
}

int main(int argc, char **argv)
{
    int provided, count;
    MPI_T_pvar_session session;
    start();
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    MPI_T_pvar_session_create(&session);
    for (int i = 1; i < argc; i++) {
        MPI_T_pvar_handle handle;
        int error = MPI_T_pvar_handle_alloc(session, index_of(argv[i]), NULL, &handle, &count);
        CHECK(error == MPI_SUCCESS && count == 1, "no handle for %s", argv[i]);
        unsigned long long before = read_counter(session, handle);
        MPI_Barrier(WORLD); /* so that none of the messages arrived before that */
        for (int message = 0; message < MESSAGES; message++)
            trade(WORLD, next, prev, 1);
        unsigned long long after = read_counter(session, handle);
        CHECK(after >= before + MESSAGES, "%s went from %llu to %llu", argv[i], before, after);
        MPI_T_pvar_handle_free(session, &handle);
    }
    MPI_T_pvar_session_free(&session);
    MPI_T_finalize();
    return finish();
}
