/* What the machine that runs an exported library has: `base/host.py` and `affinity.py`, in C. */
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

/* `place` says where the CPU reports the feature. See `FEATURE_PLACES` in cpu_features.py. */
struct feature {
    const char *name;
    unsigned place[5];
};

#ifdef __x86_64__
#include <cpuid.h>

static int has_feature(const struct feature *feature) {
    enum { LEAF, SUBLEAF, REGISTER, BIT, SAVED_STATE };
    const unsigned *place = feature->place;
    unsigned r[4];
    if (place[SAVED_STATE]) { /* Wide registers are of no use unless the kernel saves them. */
        if (!__get_cpuid(1, r, r + 1, r + 2, r + 3) || !(r[2] & bit_OSXSAVE)) return 0;
        __asm__ volatile("xgetbv" : "=a"(r[0]), "=d"(r[3]) : "c"(0));
        if ((r[0] & place[SAVED_STATE]) != place[SAVED_STATE]) return 0;
    }
    return __get_cpuid_count(place[LEAF], place[SUBLEAF], r, r + 1, r + 2, r + 3) &&
           (r[place[REGISTER]] >> place[BIT] & 1);
}
#else
#include <sys/auxv.h>

static int has_feature(const struct feature *feature) {
    return getauxval(feature->place[0]) >> feature->place[1] & 1;
}
#endif

/* Leaves the numbers as they are where the file is missing, or says "max". */
static void read_numbers(const char *path, long *first, long *second) {
    FILE *file = fopen(path, "re");
    if (!file) return;
    long numbers[2];
    int count = fscanf(file, "%ld %ld", numbers, numbers + 1);
    if (count > 0) *first = numbers[0];
    if (count > 1 && second) *second = numbers[1];
    fclose(file);
}

/* These are null unless the program uses OpenMP. */
__attribute__((weak)) int omp_get_num_places(void);
__attribute__((weak)) int omp_get_place_num_procs(int place);
__attribute__((weak)) void omp_get_place_proc_ids(int place, int *cpus);

static void add_place(int place, cpu_set_t *set) {
    int cpus[CPU_SETSIZE], count = omp_get_place_num_procs(place);
    if (count > CPU_SETSIZE) return;
    omp_get_place_proc_ids(place, cpus);
    for (int n = 0; n < count; n++) CPU_SET(cpus[n], set);
}

/* The CPUs of this thread, and those that it had before any pinning by OpenMP. 0 if unknown. */
static int read_affinity(cpu_set_t *own, cpu_set_t *allowed) {
    int places = omp_get_num_places ? omp_get_num_places() : 0;
    if (sched_getaffinity(0, sizeof *own, own)) return 0;
    CPU_ZERO(allowed);
    if (places) add_place(0, allowed);
    if (!CPU_EQUAL(own, allowed)) *allowed = *own;
    else for (int place = 1; place < places; place++) add_place(place, allowed);
    return 1;
}

/* Counts the hyperthreads of a core once, by the first of them. */
static long physical_cores(const cpu_set_t *cpus) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (long cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, cpus)) continue;
        char path[96];
        long first = cpu;
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list",
                 cpu);
        read_numbers(path, &first, NULL);
        CPU_SET(first, &cores);
    }
    return CPU_COUNT(&cores);
}

/* By the CPU affinity, and by the quota of the control group that a container sees as its root. */
static long usable_cores(void) {
    cpu_set_t own, allowed;
    long cores =
        read_affinity(&own, &allowed) ? physical_cores(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    long quota = 0, period = 0;
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, NULL);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, NULL);
    read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period);
    if (quota > 0 && period > 0 && (quota + period - 1) / period < cores)
        cores = (quota + period - 1) / period;
    return cores < 1 ? 1 : cores;
}
