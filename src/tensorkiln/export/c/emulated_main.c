/* The program that runs under qemu. It lends its memory and the package's functions over a socket,
 * and knows nothing about the model: emulator.py lays out contexts and frames. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

void *tk_pool_create(int64_t threads);
int64_t tk_run(int64_t *context, int64_t *frame);

/* As `_Request` in emulator.py. */
enum { ALLOCATE, RELEASE, WRITE, READ, CREATE_POOL, RUN };

static int channel;

static void transfer(void *data, size_t size, int sending) {
    for (char *at = data; size;) {
        ssize_t moved = sending ? write(channel, at, size) : read(channel, at, size);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) _exit(moved < 0);
        at += moved;
        size -= (size_t)moved;
    }
}

static size_t whole_pages(size_t size) {
    size_t page = (size_t)getpagesize();
    return (size + page - 1) / page * page;
}

/* Zeroed memory that ends at a page which faults, so that an overrun cannot go unseen. */
static char *allocate(size_t size) {
    size_t usable = whole_pages(size), fence = whole_pages(1);
    char *start =
        mmap(NULL, usable + fence, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + usable, fence, PROT_NONE)) return NULL;
    return start + usable - size;
}

static void release(char *data, size_t size) {
    munmap(data + size - whole_pages(size), whole_pages(size) + whole_pages(1));
}

/* A kernel that never returns must not outlive a caller that was killed. */
static void *exit_on_hang_up(void *unused) {
    struct pollfd watched = {.fd = channel, .events = POLLRDHUP};
    while (poll(&watched, 1, -1) < 0 && errno == EINTR) {}
    _exit(0);
    return unused;
}

int main(int count, char **arguments) {
    pthread_t watcher;
    if (count != 2) return 2;
    channel = atoi(arguments[1]);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (pthread_create(&watcher, NULL, exit_on_hang_up, NULL)) return 1;

    for (;;) {
        int64_t request[3], answer = 0;
        transfer(request, sizeof request, 0);
        void *address = (void *)request[1];
        size_t size = (size_t)request[2];
        switch (request[0]) {
        case ALLOCATE: answer = (int64_t)allocate(size); break;
        case RELEASE: release(address, size); break;
        case WRITE: transfer(address, size, 0); break;
        case READ: transfer(address, size, 1); break;
        case CREATE_POOL: answer = (int64_t)tk_pool_create(request[1]); break;
        case RUN: answer = tk_run(address, (int64_t *)request[2]); break;
        default: return 2;
        }
        transfer(&answer, sizeof answer, 1);
    }
}
