/* Runs the steps that its arguments list, with no traffic but theirs, and checks every byte.
 *
 *   all BYTES               each rank sends three messages to every other
 *   flow COUNT BYTES        the first rank sends to the last, one message after another
 *   post COUNT BYTES CMD    as flow, but the first rank posts them all and runs CMD before it
 *                           waits; the last one makes the file "arrived" when it has them
 *   on RANK CMD             that rank runs a shell command, in which $PPID is the rank's process
 *   hog RANK                that rank uses up its file descriptors, then makes "hogged"
 *   expect                  the first rank waits for a message that the last never sends */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int rank, ranks;

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "steps: rank %d: %s\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static char byte_at(int at, int sender, int number)
{
    return (char)(at % 251 + 7 * sender + number);
}

static void fill(char *data, int bytes, int number)
{
    for (int at = 0; at < bytes; at++)
        data[at] = byte_at(at, rank, number);
}

static void receive(int sender, int count, int bytes)
{
    char *data = malloc(bytes);
    for (int number = 0; number < count; number++) {
        MPI_Recv(data, bytes, MPI_CHAR, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int at = 0; at < bytes; at++)
            require(data[at] == byte_at(at, sender, number), "wrong data");
    }
    free(data);
}

/* Returns the buffer, to be freed once the requests are complete. */
static char *post(int receiver, int count, int bytes, MPI_Request *requests)
{
    char *data = malloc((size_t)count * bytes);
    for (int number = 0; number < count; number++) {
        char *message = data + (size_t)number * bytes;
        fill(message, bytes, number);
        MPI_Isend(message, bytes, MPI_CHAR, receiver, 0, MPI_COMM_WORLD, &requests[number]);
    }
    return data;
}

static void all(int bytes)
{
    enum { EACH = 3 };
    MPI_Request requests[ranks][EACH];
    char *data[ranks];
    for (int step = 1; step < ranks; step++)
        data[step] = post((rank + step) % ranks, EACH, bytes, requests[step]);
    for (int step = 1; step < ranks; step++)
        receive((rank + ranks - step) % ranks, EACH, bytes);
    for (int step = 1; step < ranks; step++) {
        MPI_Waitall(EACH, requests[step], MPI_STATUSES_IGNORE);
        free(data[step]);
    }
}

static void flow(int count, int bytes)
{
    char *data = malloc(bytes);
    for (int number = 0; rank == 0 && number < count; number++) {
        fill(data, bytes, number);
        MPI_Send(data, bytes, MPI_CHAR, ranks - 1, 0, MPI_COMM_WORLD);
    }
    if (rank == ranks - 1)
        receive(0, count, bytes);
    free(data);
}

static void post_and_run(int count, int bytes, const char *command)
{
    if (rank == 0) {
        MPI_Request *requests = malloc(count * sizeof *requests);
        char *data = post(ranks - 1, count, bytes, requests);
        require(!system(command), command);
        MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
        free(data);
        free(requests);
    } else if (rank == ranks - 1) {
        receive(0, count, bytes);
        require(!close(creat("arrived", 0600)), "cannot make a file");
    }
}

static void hog(void)
{
    while (dup(STDOUT_FILENO) >= 0)
        continue;
    require(!mkdir("hogged", 0700), "cannot make a directory");
}

/* Runs the step at the start of `words`, and returns how many it took. */
static int run(char **words, int left)
{
    if (left >= 2 && !strcmp(words[0], "all")) {
        all(atoi(words[1]));
        return 2;
    }
    if (left >= 3 && !strcmp(words[0], "flow")) {
        flow(atoi(words[1]), atoi(words[2]));
        return 3;
    }
    if (left >= 4 && !strcmp(words[0], "post")) {
        post_and_run(atoi(words[1]), atoi(words[2]), words[3]);
        return 4;
    }
    if (left >= 3 && !strcmp(words[0], "on")) {
        require(rank != atoi(words[1]) || !system(words[2]), words[2]);
        return 3;
    }
    if (left >= 2 && !strcmp(words[0], "hog")) {
        if (rank == atoi(words[1]))
            hog();
        return 2;
    }
    require(!strcmp(words[0], "expect"), "bad arguments");
    if (rank == 0)
        receive(ranks - 1, 1, 1);
    return 1;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int next = 1; next < argc;)
        next += run(argv + next, argc - next);
    MPI_Finalize();
    return 0;
}
