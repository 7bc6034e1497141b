/* Prints how many bytes a second some threads can read: `bandwidth BYTES THREADS`.
   It tries several ways of reading, and gives the median pass of the best. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined __AVX512F__
enum { VECTOR = 64 };
#elif defined __AVX2__
enum { VECTOR = 32 };
#else
enum { VECTOR = 16 };
#endif
enum { LINE = 64, HUGE_PAGE = 2 << 20, WAYS = 6, PASSES = 5 };

typedef uint64_t vector __attribute__((vector_size(VECTOR)));

/* How many places a thread reads at once, and how many bytes ahead it prefetches. */
static const struct { size_t streams, ahead; } ways[WAYS] = {
    {1, 2048}, {1, 4096}, {2, 2048}, {4, 0}, {4, 1024}, {8, 512},
};

static size_t share;
static pthread_barrier_t barrier;
static double seconds[WAYS][PASSES];
static volatile uint64_t sink;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void read_all(const char *data, size_t streams, size_t ahead) {
    vector sum = {0};
    size_t length = share / streams;
    for (size_t at = 0; at < length; at += 4 * LINE)
        for (const char *from = data + at; from < data + share; from += length)
            for (int n = 0; n < 4 * LINE; n += VECTOR) {
                if (n % LINE == 0) __builtin_prefetch(from + n + ahead, 0, 2);
                sum ^= *(const vector *)(from + n);
            }
    for (int n = 0; n < VECTOR / 8; n++) sink ^= sum[n];
}

static void *work(void *keeps_time) {
    char *data = aligned_alloc(HUGE_PAGE, share + HUGE_PAGE);
    if (!data) perror("bandwidth"), exit(1);
    madvise(data, share, MADV_HUGEPAGE);
    memset(data, 1, share);
    for (int pass = 0; pass < PASSES; pass++)
        for (int way = 0; way < WAYS; way++) {
            pthread_barrier_wait(&barrier);
            double start = now();
            read_all(data, ways[way].streams, ways[way].ahead);
            pthread_barrier_wait(&barrier);
            if (keeps_time) seconds[way][pass] = now() - start;
        }
    return NULL;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **arguments) {
    int threads = count == 3 ? atoi(arguments[2]) : 0;
    if (threads < 1) return fputs("usage: bandwidth BYTES THREADS\n", stderr), 2;
    share = (atoll(arguments[1]) / threads / HUGE_PAGE + 1) * HUGE_PAGE;
    pthread_barrier_init(&barrier, NULL, threads);
    for (int n = 1; n < threads; n++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, work, NULL)) return fputs("no thread\n", stderr), 1;
    }
    work(seconds);
    double least = 1e9;
    for (int way = 0; way < WAYS; way++) {
        qsort(seconds[way], PASSES, sizeof(double), ascending);
        if (seconds[way][PASSES / 2] < least) least = seconds[way][PASSES / 2];
    }
    printf("%.0f\n", share * threads / least);
}
