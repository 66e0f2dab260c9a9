/* What a window computes, refuses and promises, beyond moving data. Every rank works on the next. */
#include "program.h"

#include <complex.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define REFUSED(call, wanted)                                            \
    do {                                                                 \
        int class_;                                                      \
        MPI_Error_class(call, &class_);                                  \
        CHECK(class_ == wanted, "%s gave the class %d", #call, class_); \
    } while (0)

static MPI_Win win;

/* Accumulates as MPI_Reduce_local computes, wherever Open MPI defines the operation. */
static void same_as_reduce(MPI_Datatype type, const void *operand, const void *old, size_t size, int count)
{
    MPI_Op ops[] = {MPI_MAX, MPI_MIN, MPI_SUM, MPI_PROD, MPI_LAND, MPI_BAND, MPI_LOR,
                    MPI_BOR, MPI_LXOR, MPI_BXOR, MPI_MAXLOC, MPI_MINLOC};
    int defined = 0;
    for (int i = 0; i < COUNT(ops); i++) {
        _Alignas(16) char wanted[size], fetched[size], got[size];
        memcpy(wanted, old, size), memcpy(fetched, old, size), memcpy(got, old, size);
        if (MPI_Reduce_local(operand, wanted, count, type, ops[i]) != MPI_SUCCESS)
            continue;
        defined++;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, win);
        MPI_Accumulate(old, count, type, next, 16, count, type, MPI_REPLACE, win);
        MPI_Get_accumulate(operand, count, type, fetched, count, type, next, 16, count, type, ops[i], win);
        MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, got, count, type, next, 16, count, type, MPI_NO_OP, win);
        MPI_Win_unlock(next, win);
        char name[MPI_MAX_OBJECT_NAME];
        MPI_Type_get_name(type, name, &(int){0});
        CHECK(!memcmp(fetched, old, size) && !memcmp(got, wanted, size), "operation %d on %s is wrong", i, name);
    }
    CHECK(defined, "a type has no operation");
}

/* Static, so that the padding is zero. */
#define TYPE(c_type, type, ...)                                \
    do {                                                       \
        static const c_type both[] = {__VA_ARGS__};            \
        int half = COUNT(both) / 2;                            \
        same_as_reduce(type, both, both + half, sizeof both / 2, half); \
    } while (0)
#define NUMBERS(c_type, type) TYPE(c_type, type, 3, (c_type)-2, 0, 5, 7, 1, 6, 0)
#define REALS(c_type, type) TYPE(c_type, type, 0.1L, -2.5, 1e10, 0.7L, 3, 1e-7L)
#define COMPLEXES(c_type, type) TYPE(c_type complex, type, 1 + 2 * I, -3 + I, 0.5 - I, 4 + 4 * I)
#define PAIRS(value, index, type) \
    TYPE(struct { value v; index i; }, type, {1, 7}, {2, 1}, {3, 7}, {2, 4}, {2, 4}, {2, 4})

static void arithmetic(void)
{
    NUMBERS(signed char, MPI_SIGNED_CHAR); NUMBERS(unsigned char, MPI_UNSIGNED_CHAR);
    NUMBERS(short, MPI_SHORT); NUMBERS(unsigned short, MPI_UNSIGNED_SHORT);
    NUMBERS(int, MPI_INT); NUMBERS(unsigned, MPI_UNSIGNED); NUMBERS(long, MPI_LONG);
    NUMBERS(uint64_t, MPI_UINT64_T); NUMBERS(MPI_Aint, MPI_AINT); NUMBERS(MPI_Count, MPI_COUNT);
    NUMBERS(int, MPI_INTEGER); NUMBERS(int64_t, MPI_INTEGER8); NUMBERS(uint8_t, MPI_BYTE);
    TYPE(bool, MPI_C_BOOL, 0, 1, 0, 1, 0, 0, 1, 1); TYPE(int, MPI_LOGICAL, 0, 1, 0, 1, 0, 0, 1, 1);
    REALS(float, MPI_FLOAT); REALS(double, MPI_DOUBLE); REALS(long double, MPI_LONG_DOUBLE);
    REALS(float, MPI_REAL); REALS(double, MPI_DOUBLE_PRECISION);
    COMPLEXES(float, MPI_C_FLOAT_COMPLEX); COMPLEXES(double, MPI_DOUBLE_COMPLEX);
    COMPLEXES(long double, MPI_C_LONG_DOUBLE_COMPLEX);
    PAIRS(short, int, MPI_SHORT_INT); PAIRS(int, int, MPI_2INT); PAIRS(long, int, MPI_LONG_INT);
    PAIRS(float, int, MPI_FLOAT_INT); PAIRS(double, int, MPI_DOUBLE_INT);
    PAIRS(long double, int, MPI_LONG_DOUBLE_INT); PAIRS(float, float, MPI_2REAL);
    PAIRS(double, double, MPI_2DOUBLE_PRECISION);
}

static void refusals(const char *memory, int size)
{
    char data[64], before[size];
    memset(data, 1, sizeof data);
    MPI_Barrier(WORLD);
    memcpy(before, memory, size);
    MPI_Barrier(WORLD);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    REFUSED(MPI_Put(data, 8, MPI_BYTE, next, 0, 8, MPI_BYTE, win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Win_flush(next, win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Win_unlock(next, win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Win_complete(win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Win_attach(win, data, 8), MPI_ERR_RMA_FLAVOR);
    MPI_Win_lock_all(0, win);
    REFUSED(MPI_Win_fence(0, win), MPI_ERR_RMA_SYNC);
    REFUSED(MPI_Put(data, 8, MPI_BYTE, next, size - 7, 8, MPI_BYTE, win), MPI_ERR_RMA_RANGE);
    REFUSED(MPI_Accumulate(data, 2, MPI_INT, next, size - 4, 2, MPI_INT, MPI_SUM, win), MPI_ERR_RMA_RANGE);
    REFUSED(MPI_Put(data, 9, MPI_BYTE, next, 0, 8, MPI_BYTE, win), MPI_ERR_TRUNCATE);
    REFUSED(MPI_Fetch_and_op(data, data + 8, MPI_DOUBLE, next, 0, MPI_BAND, win), MPI_ERR_OP);
    MPI_Win_unlock_all(win);
    MPI_Barrier(WORLD);
    CHECK(!memcmp(before, memory, size), "a refused call changed the window");
}

/* One put spans two attached blocks, while memory between them is refused. */
static void attachments(void)
{
    static long memory[3];
    MPI_Aint mine, there;
    MPI_Datatype ends;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_attach(win, &memory[2], 8), MPI_Win_attach(win, &memory[0], 8);
    REFUSED(MPI_Win_attach(win, memory, 16), MPI_ERR_RMA_ATTACH);
    MPI_Get_address(memory, &mine);
    MPI_Sendrecv(&mine, 1, MPI_AINT, prev, 0, &there, 1, MPI_AINT, next, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Type_create_hindexed_block(2, 1, (MPI_Aint[]){there, there + 16}, MPI_LONG, &ends);
    MPI_Type_commit(&ends);
    MPI_Win_lock_all(0, win);
    static const long three[] = {7, 8, 9};
    int at_once = MPI_Put(three, 3, MPI_LONG, next, there, 3, MPI_LONG, win);
    REFUSED(next == rank ? at_once : MPI_Win_flush(next, win), MPI_ERR_RMA_RANGE);
    MPI_Put((long[]){1, 2}, 2, MPI_LONG, next, 0, 1, ends, win);
    REFUSED(MPI_Win_unlock_all(win), MPI_SUCCESS);
    MPI_Type_free(&ends), MPI_Win_free(&win);
    CHECK(memory[0] == 1 && memory[1] == 0 && memory[2] == 2, "the attached words are wrong");
}

static void hints(void)
{
    MPI_Comm host;
    MPI_Info info;
    MPI_Aint size;
    char *own, *other;
    int unit, me;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &me);
    MPI_Win_allocate_shared(10 * me, 1, MPI_INFO_NULL, host, &own, &win);
    MPI_Win_shared_query(win, MPI_PROC_NULL, &size, &unit, &other);
    CHECK(!me || (size == 10 && own - other == 5 * me * (me - 1)), "a shared window has gaps");
    MPI_Win_free(&win);

    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", "true"), MPI_Info_set(info, "no_locks", "true");
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "1048576");
    MPI_Win_allocate_shared(10, 1, info, host, &own, &win);
    CHECK((uintptr_t)own % (OMPI_MAJOR_VERSION >= 5 ? 1 << 20 : 4096) == 0, "%p is not aligned", own);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    REFUSED(MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win), MPI_ERR_RMA_SYNC);
    MPI_Win_free(&win), MPI_Info_free(&info), MPI_Comm_free(&host);
}

/* MPI does not promise that a put arrives before its flush, but programs wait for it. */
static void unflushed(volatile char *memory)
{
    memory[0] = 0;
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, win);
    MPI_Accumulate("x", 1, MPI_BYTE, next, 0, 1, MPI_BYTE, MPI_REPLACE, win);
    while (memory[0] != 'x')
        MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &(int){0}, MPI_STATUS_IGNORE), MPI_Win_sync(win);
    MPI_Win_unlock_all(win);
}

int main(void)
{
    static char own[256];
    start();
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int allocated = 0; allocated < 2; allocated++) {
        char *memory = own;
        REFUSED(allocated ? MPI_Win_allocate(sizeof own, 1, MPI_INFO_NULL, WORLD, &memory, &win)
                          : MPI_Win_create(own, sizeof own, 1, MPI_INFO_NULL, WORLD, &win), MPI_SUCCESS);
        unflushed(memory);
        arithmetic();
        refusals(memory, sizeof own);
        MPI_Win_free(&win);
    }
    REFUSED(MPI_Win_allocate(rank ? 8 : 1L << 60, 1, MPI_INFO_NULL, WORLD, &(void *){0}, &win), MPI_ERR_WIN);
    attachments();
    hints();
    return finish();
}
