/* A cable with a rate, a delay and loss between two TUN devices, for kernels without netem.
 *
 *   long_cable DEVICE DEVICE MBITS ROUND_TRIP_US LOSS_PERCENT
 *
 * Each direction queues one round trip's bytes, or 256 KiB if that is more. It runs until killed. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { MTU = 9000, SLOTS = 4096, LEAST_QUEUE = 256 << 10 };

/* What has come from one device, with the times at which it reaches the other. */
static struct lane {
    struct packet {
        double due;
        ssize_t size;
        char bytes[MTU];
    } packets[SLOTS];
    unsigned first, end;
    double busy_until;
} lanes[2];

static double rate, delay, loss, queue;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int make_device(const char *name)
{
    struct ifreq request = { .ifr_flags = IFF_TUN | IFF_NO_PI };
    snprintf(request.ifr_name, sizeof request.ifr_name, "%s", name);
    int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (device < 0 || ioctl(device, TUNSETIFF, &request))
        err(1, "cannot make %s", name);
    return device;
}

static void take(struct lane *lane, int device)
{
    struct packet *packet = &lane->packets[lane->end % SLOTS];
    packet->size = read(device, packet->bytes, MTU);
    double time = now(), start = lane->busy_until > time ? lane->busy_until : time;
    if (packet->size <= 0 || drand48() < loss || (start - time) * rate > queue ||
        lane->end - lane->first == SLOTS - 1)
        return;
    lane->busy_until = start + packet->size / rate;
    packet->due = lane->busy_until + delay;
    lane->end++;
}

/* Returns the seconds until the next packet is due. A device that is down loses them. */
static double deliver(struct lane *lane, int device)
{
    for (; lane->first != lane->end; lane->first++) {
        struct packet *packet = &lane->packets[lane->first % SLOTS];
        double wait = packet->due - now();
        if (wait > 0)
            return wait;
        (void)!write(device, packet->bytes, packet->size);
    }
    return 1;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        errx(2, "usage: long_cable DEVICE DEVICE MBITS ROUND_TRIP_US LOSS_PERCENT");
    struct pollfd ends[2] = { { make_device(argv[1]), POLLIN }, { make_device(argv[2]), POLLIN } };
    rate = atof(argv[3]) * 1e6 / 8, delay = atof(argv[4]) / 2e6, loss = atof(argv[5]) / 100;
    queue = 2 * delay * rate > LEAST_QUEUE ? 2 * delay * rate : LEAST_QUEUE;
    prctl(PR_SET_TIMERSLACK, 1);
    for (;;) {
        double wait = 0.5;
        for (int side = 0; side < 2; side++) {
            if (ends[side].revents)
                take(&lanes[side], ends[side].fd);
            double next = deliver(&lanes[side], ends[1 - side].fd);
            wait = next < wait ? next : wait;
        }
        ppoll(ends, 2, &(struct timespec){ .tv_nsec = wait * 1e9 }, NULL);
    }
}
