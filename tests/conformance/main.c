/* Runs the cases of the conformance suite. A passing run prints one line. */
#include "conformance.h"

#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/time.h>

static const char usage[] =
    "usage: conformance [options] [TOPIC | TOPIC.CASE]...\n"
    "  --interrupt   have a fast timer interrupt system calls, as a profiler's does\n"
    "  --list        print the names of the cases\n"
    "  --scale F     shrink lengths and counts, 0 < F <= 1 (1)\n"
    "  --seconds S   run random.traffic for this long\n"
    "  --seed N      vary the data and the random traffic (1)\n"
    "  --skip NAME   leave out a topic or a case\n"
    "  --threads     ask for MPI_THREAD_MULTIPLE and add the cases that need it\n"
    "  --verbose     print the time that each case takes\n";

/* Threads come first, so that they start before any connection exists. */
static const struct test_case *const topics[] = {
    thread_cases,     size_cases,     order_cases,      mode_cases,   probe_cases,
    cancel_cases,     datatype_cases, persistent_cases, flood_cases,  truncate_cases,
    collective_cases, window_cases,   typemap_cases,    random_cases,     naive_cases,
};

int rank, ranks, next, prev;
uint64_t seed = 1;
double scale = 1, seconds;

static const char *running = "start-up";
static bool threads, verbose, list, interrupt;
static struct names {
    char **items;
    int count;
} wanted, skipped;

void fail(const char *file, int line, const char *format, ...)
{
    char text[512], report[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    snprintf(report, sizeof report,
             "conformance: %s FAILED on rank %d of %d, seed %" PRIu64 ": %s (%s:%d)\n", running,
             rank, ranks, seed, text, file, line);
    fputs(report, stderr); /* in one piece, as other ranks may be failing too */
    MPI_Abort(WORLD, 1);
    abort();
}

static _Noreturn void refuse(const char *problem, const char *value)
{
    fprintf(stderr, "conformance: %s%s\n%s", problem, value, usage);
    exit(2);
}

static bool selects(const char *name, const struct test_case *test)
{
    size_t length = strlen(name);
    return !strncmp(name, test->name, length) && (!test->name[length] || test->name[length] == '.');
}

static bool among(struct names names, const struct test_case *test)
{
    for (int i = 0; i < names.count; i++)
        if (selects(names.items[i], test))
            return true;
    return false;
}

static void require_known(struct names names)
{
    for (int i = 0; i < names.count; i++) {
        bool known = false;
        for (int t = 0; t < COUNT(topics); t++)
            for (const struct test_case *test = topics[t]; test->name; test++)
                known |= selects(names.items[i], test);
        if (!known)
            refuse("no such topic or case: ", names.items[i]);
    }
}

static bool chosen(const struct test_case *test)
{
    if (among(skipped, test) || (test->needs == THREADS && !threads))
        return false;
    return wanted.count ? among(wanted, test) : test->needs != NAMED;
}

static double positive(const char *text, double most)
{
    char *end;
    double value = strtod(text, &end);
    if (*end || !(value > 0 && value <= most))
        refuse("number out of range: ", text);
    return value;
}

static void parse(int argc, char **argv)
{
    static const struct option options[] = {
        {"list", no_argument, NULL, 'l'},          {"scale", required_argument, NULL, 'f'},
        {"seconds", required_argument, NULL, 's'}, {"seed", required_argument, NULL, 'n'},
        {"skip", required_argument, NULL, 'x'},    {"threads", no_argument, NULL, 't'},
        {"verbose", no_argument, NULL, 'v'},       {"interrupt", no_argument, NULL, 'i'},
        {0},
    };
    skipped.items = calloc(argc, sizeof *skipped.items);
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'i': interrupt = true; break;
        case 'l': list = true; break;
        case 'f': scale = positive(optarg, 1); break;
        case 's': seconds = positive(optarg, 1e9); break;
        case 'n': seed = (uint64_t)positive(optarg, 1e15); break;
        case 'x': skipped.items[skipped.count++] = optarg; break;
        case 't': threads = true; break;
        case 'v': verbose = true; break;
        default: refuse("bad option", "");
        }
    }
    wanted = (struct names){argv + optind, argc - optind};
    require_known(wanted);
    require_known(skipped);
}

static volatile sig_atomic_t interrupted;

static void on_timer(int signal)
{
    interrupted = signal;
}

static void start_interrupting(void)
{
    struct sigaction action = {.sa_handler = on_timer}; /* without SA_RESTART */
    struct itimerval every = {{0, 200}, {0, 200}};
    CHECK(!sigaction(SIGALRM, &action, NULL) && !setitimer(ITIMER_REAL, &every, NULL), "no timer");
}

static void run(const struct test_case *test)
{
    double start = MPI_Wtime();
    int stray;
    running = test->name;
    test->run();
    MPI_Barrier(WORLD);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &stray, MPI_STATUS_IGNORE);
    CHECK(!stray, "a message arrived that nobody expects");
    MPI_Barrier(WORLD);
    if (verbose && rank == 0) {
        printf("%-28s %7.3f s\n", test->name, MPI_Wtime() - start);
        fflush(stdout);
    }
}

int main(int argc, char **argv)
{
    int provided, passed = 0;
    parse(argc, argv);
    if (list) {
        for (int t = 0; t < COUNT(topics); t++)
            for (const struct test_case *test = topics[t]; test->name; test++)
                puts(test->name);
        return 0;
    }

    MPI_Init_thread(&argc, &argv, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(!threads || provided == MPI_THREAD_MULTIPLE, "thread level %d", provided);
    next = (rank + 1) % ranks;
    prev = (rank + ranks - 1) % ranks;
    if (interrupt)
        start_interrupting();

    for (int t = 0; t < COUNT(topics); t++) {
        for (const struct test_case *test = topics[t]; test->name; test++) {
            if (chosen(test)) {
                run(test);
                passed++;
            }
        }
    }
    CHECK(passed > 0, "no case was selected");
    MPI_Finalize();
    /* A signal would interrupt the write of the closing line, which stdio does not repeat. */
    signal(SIGALRM, SIG_IGN);
    if (interrupt && !interrupted)
        refuse("the timer never fired", "");
    if (rank == 0)
        printf("conformance: %d cases passed on %d ranks\n", passed, ranks);
    return 0;
}
