/* Two ranks on one Soft-RoCE device: MPI beside bare RC verbs, in alternating rounds.
 * Prints "name value" lines. x86-64 only, as it counts instructions by single-stepping.
 *
 *   rc time    latency and bandwidth, and their ratios to bare verbs' in the same round
 *   rc count   instructions, in all and by library; posts and pinned memory
 *   rc trace   that, and each instruction's library, offset and count, for addr2line */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <mpi.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <x86intrin.h>

enum { ROUNDS = 101, TRIPS = 128, STREAMS = 11, WINDOW = 4, MIB = 1 << 20, STEPPED = 64, IPV4_GID = 1 };
#define NEED(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))
#define WORLD MPI_COMM_WORLD

static int rank, peer;
static char *memory;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct { uint64_t address; uint32_t qp, rkey; } own, far;

static void mpi_send(int size) { MPI_Send(memory, size, MPI_BYTE, peer, 1, WORLD); }
static void mpi_receive(int size) { MPI_Recv(memory, size, MPI_BYTE, peer, 1, WORLD, MPI_STATUS_IGNORE); }

static void mpi_stream(void) {
    MPI_Request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(memory + i * MIB, MIB, MPI_BYTE, peer, 2, WORLD, requests + i);
        else MPI_Irecv(memory + i * MIB, MIB, MPI_BYTE, peer, 2, WORLD, requests + i);
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    rank ? mpi_send(0) : mpi_receive(0);
}

static void bare_post(enum ibv_wr_opcode opcode, int offset, int size) {
    static unsigned count;
    struct ibv_sge sge = {(uintptr_t)memory + offset, size, mr->lkey};
    struct ibv_send_wr *bad, request = {.sg_list = &sge, .num_sge = 1, .opcode = opcode};
    request.send_flags = (size <= 64 ? IBV_SEND_INLINE : 0) | (++count % 32 ? 0 : IBV_SEND_SIGNALED);
    request.wr.rdma.remote_addr = far.address + offset, request.wr.rdma.rkey = far.rkey;
    NEED(!ibv_post_send(qp, &request, &bad));
}

static void bare_offer(void) {
    struct ibv_sge sge = {(uintptr_t)memory, 64, mr->lkey};
    struct ibv_recv_wr *bad, request = {.sg_list = &sge, .num_sge = 1};
    NEED(!ibv_post_recv(qp, &request, &bad));
}

static void bare_send(int size) { bare_post(IBV_WR_SEND, 0, size); }

static void bare_receive(int size) {
    struct ibv_wc done;
    while (ibv_poll_cq(cq, 1, &done) != 1 || (!done.status && done.opcode != IBV_WC_RECV)) {}
    NEED(!done.status && (int)done.byte_len == size);
    bare_offer();
}

static void bare_stream(void) {
    for (int i = 0; rank == 0 && i < WINDOW; i++) bare_post(IBV_WR_RDMA_WRITE, i * MIB, MIB);
    if (rank == 0) bare_send(8), bare_receive(8);
    else bare_receive(8), bare_send(8);
}

static void bare_connect(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_pd *pd;
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    NEED(devices && *devices && (context = ibv_open_device(*devices)) && (pd = ibv_alloc_pd(context)));
    NEED((cq = ibv_create_cq(context, 256, NULL, NULL, 0)) && (mr = ibv_reg_mr(pd, memory, WINDOW * MIB, rights)));
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {128, 16, 1, 1, 64}, .qp_type = IBV_QPT_RC};
    NEED(qp = ibv_create_qp(pd, &init));
    own.address = (uintptr_t)memory, own.qp = qp->qp_num, own.rkey = mr->rkey;
    MPI_Sendrecv(&own, sizeof own, MPI_BYTE, peer, 3, &far, sizeof far, MPI_BYTE, peer, 3, WORLD, MPI_STATUS_IGNORE);
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = rights, .path_mtu = IBV_MTU_4096,
        .dest_qp_num = far.qp, .min_rnr_timer = 12, .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = IPV4_GID, .hop_limit = 1}}};
    NEED(!ibv_query_gid(context, 1, IPV4_GID, &to.ah_attr.grh.dgid));
    NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    for (int i = 0; i < 16; i++) bare_offer();
    to.qp_state = IBV_QPS_RTR;
    NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
                                     | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    NEED(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT
                                     | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    MPI_Barrier(WORLD);
}

static const struct way { void (*send)(int), (*receive)(int), (*stream)(void); const char *prefix; } ways[] = {
    {mpi_send, mpi_receive, mpi_stream, ""}, {bare_send, bare_receive, bare_stream, "bare_"}};

static double latency(const struct way *way) {
    double start = MPI_Wtime();
    for (int i = 0; i < TRIPS; i++) {
        if (rank == 0) way->send(8), way->receive(8);
        else way->receive(8), way->send(8);
    }
    return (MPI_Wtime() - start) / TRIPS / 2 * 1e6;
}

static double bandwidth(const struct way *way) {
    double start = MPI_Wtime();
    way->stream();
    return WINDOW * MIB / (MPI_Wtime() - start) / 1e6;
}

static void *trace[STEPPED * 10000];
static volatile size_t steps;
static int tracing;

static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    NEED(steps < sizeof trace / sizeof *trace);
    trace[steps++] = info->si_addr;
}

/* User-space instructions of one call. The flags are pushed, so build with -mno-red-zone. */
static double instructions(void (*call)(int)) {
    enum { TRAP_FLAG = 0x100 };
    size_t before = steps;
    __writeeflags(__readeflags() | TRAP_FLAG);
    call(8);
    __writeeflags(__readeflags() & ~TRAP_FLAG);
    return steps - before;
}

static int by_address(const void *a, const void *b) {
    return (*(char *const *)a > *(char *const *)b) - (*(char *const *)a < *(char *const *)b);
}

/* Prints each library's share of the steps taken, and forgets them. */
static void attribute(const char *prefix) {
    Dl_info in = {0}, next;
    size_t first = 0;
    qsort(trace, steps, sizeof *trace, by_address);
    for (size_t i = 0, end; i <= steps; i = end) {
        for (end = i + 1; end < steps && trace[end] == trace[i]; end++) {}
        if (i == steps || !dladdr(trace[i], &next)) next = (Dl_info){.dli_fname = "unknown"};
        if (i > 0 && (i == steps || next.dli_fbase != in.dli_fbase)) {
            printf("%sinstructions_in_%s %.3f\n", prefix, basename(in.dli_fname), (double)(i - first) / STEPPED);
            first = i;
        }
        in = next;
        if (tracing && i < steps)
            printf("%sstep %s %#tx %zu\n", prefix, in.dli_fname, (char *)trace[i] - (char *)in.dli_fbase, end - i);
    }
    steps = 0;
}

/* The number after `label` in a file of /proc/self. */
static double figure(const char *path, const char *label) {
    char text[4096] = "", *found;
    FILE *file = fopen(path, "r");
    NEED(file && fread(text, 1, sizeof text - 1, file) && !fclose(file) && (found = strstr(text, label)));
    return atof(found + strlen(label));
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints the median. */
static void say(const char *prefix, const char *name, double *values, int count) {
    qsort(values, count, sizeof *values, ascending);
    if (rank == 0) printf("%s%s %.3f\n", prefix, name, values[count / 2]);
}

static void compare(const char *name, double (*measure)(const struct way *), int rounds) {
    double values[3][ROUNDS];
    for (int round = -1; round < rounds; round++) {
        double mpi = measure(ways), bare = measure(ways + 1);
        if (round >= 0) values[0][round] = mpi, values[1][round] = bare, values[2][round] = mpi / bare;
    }
    say("", name, values[0], rounds), say("bare_", name, values[1], rounds), say("ratio_", name, values[2], rounds);
}

/* Means, so that work done in batches counts. No receive starts before its message has landed. */
static void count_instructions(const struct way *way, atomic_int *answered) {
    double send = 0, receive = 0;
    for (int i = 0; i < STEPPED; i++) {
        if (rank == 1) {
            way->receive(8), way->send(8), *answered = 1;
            continue;
        }
        send += instructions(way->send) / STEPPED;
        while (!atomic_exchange(answered, 0)) usleep(100);
        receive += instructions(way->receive) / STEPPED;
    }
    say(way->prefix, "instructions_send", &send, 1), say(way->prefix, "instructions_receive", &receive, 1);
    attribute(way->prefix);
}

static void count(void) {
    /* Soft-RoCE makes one write(2) for each post. */
    double at_start = figure("/proc/self/status", "VmPin:");
    latency(ways);
    double for_peer = figure("/proc/self/status", "VmPin:") - at_start, posts = figure("/proc/self/io", "syscw:");
    latency(ways);
    posts = (figure("/proc/self/io", "syscw:") - posts) / TRIPS;
    say("", "kib_pinned_at_start", &at_start, 1), say("", "kib_pinned_for_peer", &for_peer, 1);
    say("", "posts_per_message", &posts, 1);

    int board = open("/tmp/rc-board", O_RDWR | O_CREAT, 0600);
    NEED(board >= 0 && !ftruncate(board, sizeof(atomic_int)));
    atomic_int *answered = mmap(NULL, sizeof *answered, PROT_READ | PROT_WRITE, MAP_SHARED, board, 0);
    NEED(answered != MAP_FAILED);
    bare_connect();
    NEED(!sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL));
    for (int way = 0; way < 2; way++) latency(ways + way), count_instructions(ways + way, answered);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    NEED(argc == 2 && (memory = aligned_alloc(4096, WINDOW * MIB)));
    memset(memory, 1, WINDOW * MIB);
    tracing = !strcmp(argv[1], "trace");
    if (tracing || !strcmp(argv[1], "count")) {
        count();
    } else {
        bare_connect();
        compare("lat_8", latency, ROUNDS), compare("mbytes_1048576", bandwidth, STREAMS);
    }
    MPI_Finalize();
}
