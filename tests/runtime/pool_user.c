/* Runs the export "halving" as a program that flushes denormals to zero would.
 *
 * Prints how many results are denormal before, while and after it flushes them, and then how many
 * CPUs each of its threads may use. */
#define _GNU_SOURCE
#include <dirent.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "halving.h"

enum { COUNT = 1 << 20, RUNS = 20 };
static union { unsigned bits; float value; } x[COUNT];

static void flush_denormals(int on) {
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8040) | (on ? 0x8040 : 0));
#else
    __asm__ volatile("msr fpcr, %0" : : "r"((long)on << 24));
#endif
}

int main(void) {
    halving_model *model;
    int64_t shape[] = {COUNT};
    tkm_tensor input = {"float32", 1, shape, x}, output;
    if (halving_create(THREADS, &model)) return 1;
    for (int n = 0; n < COUNT; n++) x[n].bits = 1 << 23; /* The least normal number. */
    for (int phase = 0; phase < 3; phase++) {
        long denormals = 0;
        flush_denormals(phase == 1);
        for (int run = 0; run < RUNS; run++) {
            if (halving_run(model, &input, 1, &output, 1)) return 1;
            for (int n = 0; n < COUNT; n++) denormals += ((const unsigned *)output.data)[n] != 0;
        }
        printf("%ld ", denormals);
    }
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *thread; (thread = readdir(threads));) {
        cpu_set_t cpus;
        if (atoi(thread->d_name) && !sched_getaffinity(atoi(thread->d_name), sizeof cpus, &cpus))
            printf("%d ", CPU_COUNT(&cpus));
    }
    return 0;
}
