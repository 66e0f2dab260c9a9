/* One passive-target operation and its flush, in microseconds, while the target waits in a barrier.
 *   create_put_N, create_get_N, create_acc_N, create_fadd_8           on a window from MPI_Win_create
 *   allocate_put_N, allocate_get_N, allocate_acc_N, allocate_fadd_8   on one from MPI_Win_allocate
 * A figure whose window this MPI cannot make is left out. */
#include "measure.h"
#include "window.h"

static long added;

static void put(int size) { MPI_Put(out, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window); }
static void get(int size) { MPI_Get(in, size, MPI_BYTE, 1, 0, size, MPI_BYTE, window); }

static void acc(int size) {
    MPI_Accumulate(out, size / 8, MPI_UINT64_T, 1, 0, size / 8, MPI_UINT64_T, MPI_SUM, window);
    added++;
}

static void fadd(int size) {
    static const long one = 1;
    (void)size;
    MPI_Fetch_and_op(&one, in, MPI_LONG, 1, 0, MPI_SUM, window);
    added++;
}

static void (*operation)(int);

static void operate(int size, long n) {
    for (long i = 0; rank == 0 && i < n; i++) operation(size), MPI_Win_flush(1, window);
    MPI_Barrier(MPI_COMM_WORLD);
}

static double on_window(enum flavour flavour, void (*chosen)(int), int size) {
    char *own = zeroed(size), *memory = own;
    require(chosen != fadd || size == sizeof added, "fetch-and-add takes 8 bytes");
    if (!open_window(flavour, size, &memory)) return free(own), UNSUPPORTED;
    operation = chosen, added = 0;
    memset(in, 0, size);
    if (chosen == get) memcpy(memory, out, size);
    else memset(memory, 0, size);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    double time = seconds(operate, size) * 1e6;
    MPI_Win_sync(window);
    if (chosen == put && rank == 1) require(!memcmp(memory, out, size), "wrong data");
    if (chosen == get && rank == 0) require(!memcmp(in, out, size), "wrong data");
    if (chosen == fadd && rank == 0) require(*(long *)in == added - 1, "wrong data");
    MPI_Bcast(&added, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    for (int i = 0; chosen == acc && rank == 1 && i < size / 8; i++)
        require(((unsigned long *)memory)[i] == added * ((unsigned long *)out)[i], "wrong data");
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    free(own);
    return time;
}

static double create_put(int size) { return on_window(CREATE, put, size); }
static double create_get(int size) { return on_window(CREATE, get, size); }
static double create_acc(int size) { return on_window(CREATE, acc, size); }
static double create_fadd(int size) { return on_window(CREATE, fadd, size); }
static double allocate_put(int size) { return on_window(ALLOCATE, put, size); }
static double allocate_get(int size) { return on_window(ALLOCATE, get, size); }
static double allocate_acc(int size) { return on_window(ALLOCATE, acc, size); }
static double allocate_fadd(int size) { return on_window(ALLOCATE, fadd, size); }

int main(int argc, char **argv) {
    const struct family families[] = {
        {"create_put", create_put, 1, 1}, {"allocate_put", allocate_put, 1, 1},
        {"create_get", create_get, 1, 1}, {"allocate_get", allocate_get, 1, 1},
        {"create_acc", create_acc, 1, 1}, {"allocate_acc", allocate_acc, 1, 1},
        {"create_fadd", create_fadd, 1, 1}, {"allocate_fadd", allocate_fadd, 1, 1}, {0}};
    return run(argc, argv, families, NULL);
}
