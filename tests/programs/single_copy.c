/* single_copy MODE: long messages, bursts and windows between two ranks, where single copies meet an
 * obstacle.
 *   secret      The buffers are valid, but out of the kernel's reach, as a driver's mapping is.
 *   undumpable  The ranks stop being traceable in mid-job.
 *   yama        A stand-in for Yama admits no sibling unless the rank has said so.
 *   yama_any    The same, and the rank has admitted everybody before MPI_Init, as btl/vader does. */
#include "program.h"
#include <errno.h>
#include <linux/capability.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum { WORDS = 1 << 17, BURST = 16, PART = WORDS / BURST - 100, SYS_SECRET = 447 };

static bool has_yama;

static char *permission_file(pid_t pid)
{
    static char path[32];
    snprintf(path, sizeof path, "ptracer.%d", pid);
    return path;
}

static long ptracer_of(pid_t pid)
{
    char text[32] = "";
    return readlink(permission_file(pid), text, sizeof text - 1) > 0 ? atol(text) : 0;
}

int prctl(int option, ...)
{
    long word[4];
    va_list words;
    va_start(words, option);
    for (int i = 0; i < 4; i++)
        word[i] = va_arg(words, long);
    va_end(words);
    if (!has_yama || option != PR_SET_PTRACER)
        return syscall(SYS_prctl, option, word[0], word[1], word[2], word[3]);
    char text[32];
    snprintf(text, sizeof text, "%ld", word[0]);
    unlink(permission_file(getpid()));
    return symlink(text, permission_file(getpid()));
}

static ssize_t copy(long call, pid_t pid, const struct iovec *here, unsigned long count,
                    const struct iovec *there, unsigned long there_count, unsigned long flags)
{
    if (has_yama && pid != getpid()) {
        long ptracer = ptracer_of(pid);
        if (ptracer != (long)PR_SET_PTRACER_ANY && ptracer != getppid())
            return errno = EPERM, -1;
    }
    return syscall(call, pid, here, count, there, there_count, flags);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *here, unsigned long count,
                         const struct iovec *there, unsigned long there_count, unsigned long flags)
{
    return copy(SYS_process_vm_readv, pid, here, count, there, there_count, flags);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *here, unsigned long count,
                          const struct iovec *there, unsigned long there_count, unsigned long flags)
{
    return copy(SYS_process_vm_writev, pid, here, count, there, there_count, flags);
}

/* Root may trace even a process that is not dumpable. */
static void drop_the_right_to_trace(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    CHECK(!syscall(SYS_capget, &header, sets), "cannot read the capabilities");
    sets[0].permitted &= ~(1u << CAP_SYS_PTRACE);
    sets[0].effective &= sets[0].permitted;
    CHECK(!syscall(SYS_capset, &header, sets), "cannot drop a capability");
}

static uint64_t *allocate(bool secret)
{
    int file = secret ? syscall(SYS_SECRET, 0) : -1;
    CHECK(!secret || !ftruncate(file, 8 * WORDS), "there is no secret memory");
    int flags = secret ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
    uint64_t *words = mmap(NULL, 8 * WORDS, PROT_READ | PROT_WRITE, flags, file, 0);
    CHECK(words != MAP_FAILED, "cannot map a buffer");
    return words;
}

static void fill(uint64_t *words, uint64_t key)
{
    for (size_t i = 0; i < WORDS; i++)
        words[i] = word_of(key, i);
}

/* The sender stays out of MPI for a while, which leaves the copying to the receiver. */
static void messages(uint64_t *words, int count, int each, int key)
{
    MPI_Request requests[BURST];
    bool sends = rank == key % 2;
    fill(words, sends ? key : 0);
    for (int i = 0; i < count; i++)
        if (sends)
            MPI_Isend(words + i * each, each, MPI_UINT64_T, next, 0, WORLD, &requests[i]);
        else
            MPI_Irecv(words + i * each, each, MPI_UINT64_T, next, 0, WORLD, &requests[i]);
    if (sends)
        usleep(10000);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    check_words(words, count * each, key);
}

static void one_sided(MPI_Win window, uint64_t *exposed, int key)
{
    uint64_t *own = make_words(WORDS, key), *copy = make_words(WORDS, 0);
    MPI_Win_fence(0, window);
    MPI_Put(own, WORDS, MPI_UINT64_T, next, 0, WORDS, MPI_UINT64_T, window);
    MPI_Win_fence(0, window);
    check_words(exposed, WORDS, key);
    MPI_Get(copy, WORDS, MPI_UINT64_T, next, 0, WORDS, MPI_UINT64_T, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    check_words(copy, WORDS, key);
    free(own);
    free(copy);
}

int main(int argc, char **argv)
{
    const char *mode = argv[argc - 1];
    bool is_secret = !strcmp(mode, "secret"), admits_all = !strcmp(mode, "yama_any");
    has_yama = !strncmp(mode, "yama", 4);
    drop_the_right_to_trace();
    if (admits_all)
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    start();
    uint64_t *words = allocate(is_secret), *exposed = allocate(is_secret);
    MPI_Win window;
    MPI_Win_create(exposed, 8 * WORDS, 8, MPI_INFO_NULL, WORLD, &window);
    for (int key = 1; key <= 6; key++) {
        /* Rank 0 first meets the obstacle in a burst, and rank 1 in a long message. */
        if (key == 4 + rank && !strcmp(mode, "undumpable"))
            prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
        if (key % 2)
            messages(words, 1, WORDS, key);
        messages(words, BURST, PART, key);
        messages(words, 1, WORDS, key);
        one_sided(window, exposed, key);
    }
    MPI_Win_free(&window);
    long expected = admits_all ? (long)PR_SET_PTRACER_ANY : getppid();
    CHECK(!has_yama || ptracer_of(getpid()) == expected, "%ld may trace", ptracer_of(getpid()));
    return finish();
}
