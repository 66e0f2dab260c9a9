/* What only an RDMA transport can get wrong, between two ranks. Prints "done" if all was right.
 *
 *   remapped       buffers whose pages change between messages, or cannot be written
 *   truncated      a buffer that maps a file, which loses its pages between messages
 *   puts COUNT     so many puts of a word in one epoch
 *   reused COUNT   COUNT buffers of 256 KiB, each sent four times
 *   crowded        ranks 0 and 1 cache all that they may pin, and then first talk to rank 2
 *   readdressed C  the shell command runs before the ranks first talk
 *   long MIB       one message of that length
 *   unattended     rank 0's first send must complete while rank 1 stays out of MPI
 *   bursts         answered messages, then bursts that rank 1 sleeps through; it ends with SIGUSR1
 *                  to itself, which is ignored unless Ferrule takes it
 *   outlived       rank 1 receives a burst only after rank 0 has finalized
 *   spawns COUNT   rank 0 spawns that many jobs in turn, and must not keep memory pinned for them
 *   stopped SECS   rank 1 is stopped for that long while rank 0 first sends to it
 *   cut COMMAND    the shell command runs between messages, which then go on for ever */
#include "program.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

enum { SIZE = 256 << 10 };
static uint64_t serial;

/* Gives rank 0's buffer contents that no earlier message had. */
static void fill(uint64_t *words, size_t size)
{
    serial++;
    for (size_t i = 0; rank == 0 && i < size / 8; i++)
        words[i] = serial << 40 | i;
}

static void deliver(uint64_t *words, size_t size, const char *what)
{
    if (rank == 0)
        MPI_Send(words, size, MPI_BYTE, 1, 0, WORLD);
    else
        MPI_Recv(words, size, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (size_t i = 0; rank == 1 && i < size / 8; i++)
        CHECK(words[i] == (serial << 40 | i), "%s", what);
}

static void pass(void *buffer, size_t size, const char *what)
{
    fill(buffer, size);
    deliver(buffer, size, what);
}

static char *map(void *at, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    char *start = mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(start != MAP_FAILED, "mmap failed");
    return start;
}

static void remapped(void)
{
    char *buffer = map(NULL, SIZE), *other = map(NULL, SIZE);
    pass(buffer, SIZE, "wrong data at first");
    pass(other, SIZE, "wrong data at first");
    CHECK(!munmap(buffer + SIZE / 2, SIZE / 4), "munmap failed");
    map(buffer + SIZE / 2, SIZE / 4);
    pass(buffer, SIZE, "wrong data after munmap");
    CHECK(!madvise(buffer, SIZE, MADV_DONTNEED), "madvise failed");
    pass(buffer, SIZE, "wrong data after madvise");
    CHECK(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == buffer, "mremap failed");
    pass(buffer, SIZE, "wrong data after mremap onto a buffer");
    pass(map(other, SIZE), SIZE, "wrong data after mremap away from a buffer");
    pass(map(buffer, SIZE), SIZE, "wrong data after mmap over a buffer");

    char *block = NULL;
    for (int i = 0; i < 12; i++) {
        size_t size = SIZE << i % 3;
        pass(block = realloc(block, size), size, "wrong data after realloc");
        if (i % 4 == 3)
            free(block), block = NULL;
    }

    CHECK(mallopt(M_MMAP_THRESHOLD, 16 * SIZE) && mallopt(M_TRIM_THRESHOLD, 0), "mallopt failed");
    int trims = 0;
    for (int i = 0; i < 9; i++) {
        /* A larger block lies past whatever was allocated while the last one was in use. */
        size_t size = SIZE << (1 + i / 3);
        pass(block = malloc(size), size, "wrong data after the heap shrank");
        char *end = sbrk(0);
        free(block);
        trims += (char *)sbrk(0) < end;
    }
    CHECK(trims > 0, "the heap never shrank");

    pid_t child = fork();
    CHECK(child >= 0, "fork failed");
    if (child == 0)
        for (;;)
            pause();
    pass(buffer, SIZE, "wrong data after fork");
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child, "the child is gone");

    uint64_t *constant = (uint64_t *)map(NULL, SIZE);
    fill(constant, SIZE);
    CHECK(rank == 1 || !mprotect(constant, SIZE, PROT_READ), "mprotect failed");
    deliver(constant, SIZE, "wrong data from a read-only buffer");
    CHECK(!mprotect(constant, SIZE, PROT_READ | PROT_WRITE), "mprotect failed");
    pass(constant, SIZE, "wrong data from a buffer that was read-only");
}

static void truncated(void)
{
    for (int flags = MAP_SHARED; flags <= MAP_PRIVATE; flags++) {
        int file = fileno(tmpfile());
        CHECK(!ftruncate(file, 2 * SIZE), "ftruncate failed");
        char *buffer = mmap(NULL, 2 * SIZE, PROT_READ | PROT_WRITE, flags, file, 0);
        for (int i = 0; i < 4; i++) {
            pass(buffer, 2 * SIZE, "wrong data after ftruncate");
            CHECK(!ftruncate(file, 0) && !ftruncate(file, 2 * SIZE), "ftruncate failed");
        }
    }
}

static void put_words(int count)
{
    uint64_t *words = make_words(count, rank);
    MPI_Win win;
    MPI_Win_create(words, count * sizeof *words, sizeof *words, MPI_INFO_NULL, WORLD, &win);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    for (int i = 0; rank == 0 && i < count; i++)
        MPI_Put(&words[i], 1, MPI_UINT64_T, 1, i, 1, MPI_UINT64_T, win);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    check_words(words, count, 0);
}

static void await_file(const char *name)
{
    while (access(name, F_OK))
        usleep(20000);
}

static void make_file(const char *name)
{
    CHECK(!close(creat(name, 0600)), "cannot make a file");
}

static void trade_words(int count, MPI_Comm comm, int peer)
{
    for (int i = 0, got; i < count; i++) {
        MPI_Sendrecv(&i, 1, MPI_INT, peer, 1, &got, 1, MPI_INT, peer, 1, comm, MPI_STATUS_IGNORE);
        CHECK(got == i, "wrong data in an answer");
    }
}

static void pass_words(int count)
{
    for (uint64_t word; count > 0; count--)
        pass(&word, 8, "wrong data in a burst");
}

static void make_progress(void)
{
    int found;
    MPI_Iprobe(0, 2, WORLD, &found, MPI_STATUS_IGNORE);
}

static void bursts(void)
{
    trade_words(100, WORLD, 1 - rank);
    for (int burst = 0; burst < 2; burst++) {
        const char *name = burst ? "second" : "first";
        if (rank == 1)
            await_file(name);
        pass_words(40);
        if (rank == 0)
            make_file(name);
        trade_words(1, WORLD, 1 - rank);
    }
    if (rank == 1)
        raise(SIGUSR1), make_progress();
    trade_words(1, WORLD, 1 - rank);
}

static long pinned_kib(void)
{
    return number_in("/proc/self/status", "VmPin: %ld");
}

static void reuse(size_t count)
{
    char *buffers = map(NULL, count * SIZE);
    for (size_t i = 0; i < 4 * count; i++)
        pass(buffers + i % count * SIZE, SIZE, "wrong data in a reused buffer");
}

/* Rank 0 calls, and rank 1 is called. */
static void crowded(void)
{
    int word = 0;
    if (rank < 2) {
        reuse(8);
        rlim_t bytes = pinned_kib() << 10;
        CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}), "setrlimit failed");
        trade_words(1, WORLD, 1 - rank);
    }
    if (rank != 0)
        MPI_Recv(&word, 1, MPI_INT, rank == 2 ? 0 : 2, 3, WORLD, MPI_STATUS_IGNORE);
    word++;
    if (rank != 1)
        MPI_Ssend(&word, 1, MPI_INT, rank == 0 ? 2 : 1, 3, WORLD);
    CHECK(rank != 1 || word == 3, "wrong data from rank 2");
}

static void spawn_one(char *program)
{
    char path[4096];
    const char *name = "OMPI_MCA_mca_base_component_path";
    snprintf(path, sizeof path, "%s=%s", name, getenv(name));
    long before = pinned_kib();
    MPI_Comm child;
    MPI_Comm_spawn("env", (char *[]){path, program, "spawned", NULL}, 1, MPI_INFO_NULL, 0,
                   MPI_COMM_SELF, &child, MPI_ERRCODES_IGNORE);
    trade_words(20, child, 0);
    CHECK(pinned_kib() > before, "nothing was pinned for the spawned job");
    MPI_Comm_disconnect(&child);
    for (double start = MPI_Wtime(); pinned_kib() > before; make_progress())
        CHECK(MPI_Wtime() < start + 60, "memory stays pinned for a job that has gone");
}

static void stop_for(int seconds)
{
    char command[128];
    int pid = getpid();
    snprintf(command, sizeof command, "kill -STOP %d; : >stopped; sleep %d; kill -CONT %d", pid, seconds, pid);
    CHECK(!system(command), "cannot stop");
}

int main(int argc, char **argv)
{
    uint64_t word;
    signal(SIGUSR1, SIG_IGN);
    start();
    CHECK(argc > 1, "no arguments");
    size_t number = argc > 2 ? atoi(argv[2]) : 0;
    if (!strcmp(argv[1], "remapped")) {
        remapped();
    } else if (!strcmp(argv[1], "truncated")) {
        truncated();
    } else if (!strcmp(argv[1], "puts")) {
        put_words(number);
    } else if (!strcmp(argv[1], "reused")) {
        reuse(number);
    } else if (!strcmp(argv[1], "crowded")) {
        crowded();
    } else if (!strcmp(argv[1], "readdressed")) {
        CHECK(argc == 3 && (rank == 1 || !system(argv[2])), "cannot change the address");
        rank == 0 ? make_file("readdressed") : await_file("readdressed");
        trade_words(20, WORLD, 1 - rank);
    } else if (!strcmp(argv[1], "long")) {
        pass(map(NULL, number << 20), number << 20, "wrong data in a long message");
    } else if (!strcmp(argv[1], "unattended")) {
        if (rank == 1)
            await_file("sent");
        pass(&word, 8, "wrong data");
        make_file("sent");
    } else if (!strcmp(argv[1], "bursts")) {
        bursts();
    } else if (!strcmp(argv[1], "outlived")) {
        trade_words(20, WORLD, 1 - rank);
        if (rank == 1)
            await_file("finalized"), usleep(300000);
        pass_words(90);
    } else if (!strcmp(argv[1], "spawns")) {
        trade_words(20, WORLD, 1 - rank);
        while (rank == 0 && number--)
            spawn_one(argv[0]);
        rank == 0 ? make_file("spawned") : await_file("spawned");
    } else if (!strcmp(argv[1], "spawned")) {
        MPI_Comm parent;
        MPI_Comm_get_parent(&parent);
        trade_words(20, parent, 0);
        MPI_Comm_disconnect(&parent);
    } else if (!strcmp(argv[1], "stopped")) {
        rank == 1 ? stop_for(number) : await_file("stopped");
        pass(&word, 8, "wrong data");
    } else {
        CHECK(argc == 3 && !strcmp(argv[1], "cut"), "bad arguments");
        MPI_Barrier(WORLD);
        CHECK(rank == 1 || !system(argv[2]), "cannot cut the link");
        for (;;)
            pass(&word, 8, "wrong data");
    }
    MPI_Finalize();
    if (rank == 0)
        make_file("finalized");
    if (rank == 1)
        puts("done");
    return 0;
}
