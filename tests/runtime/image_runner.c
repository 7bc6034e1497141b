/* image_runner BASE SIZE CODE_BYTES ENTRY ARGUMENT SYMBOL...
 *
 * Prints the address of each symbol. It then reads SIZE bytes to the address BASE, makes the first
 * CODE_BYTES executable, calls ENTRY(ARGUMENT), and writes the bytes back out. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int count, char **words) {
    char *base = (char *)atol(words[1]);
    size_t size = atol(words[2]), code_bytes = atol(words[3]);
    for (int n = 6; n < count; n++) printf("%ld ", (long)dlsym(RTLD_DEFAULT, words[n]));
    puts("");
    fflush(stdout);
    if (mmap(base, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != base) return 1;
    if (fread(base, 1, size, stdin) != size) return 2;
    if (mprotect(base, code_bytes, PROT_READ | PROT_EXEC)) return 3;
    __builtin___clear_cache(base, base + code_bytes);
    ((void (*)(long))atol(words[4]))(atol(words[5]));
    return fwrite(base, 1, size, stdout) != size;
}
