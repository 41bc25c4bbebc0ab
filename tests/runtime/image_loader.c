/* Loads a flat image as its format says, and prints what its only export returns. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

static int32_t twice(int32_t x) { return 2 * x; }

int main(void) {
    static uint32_t file[1 << 16];
    if (!fread(file, 1, sizeof file, stdin) || memcmp(file, "RNDLCODE", 8) || file[2] != 1) return 1;
    uint32_t imports = file[4], exports = file[5], size = file[7], *offsets = file + 8;
    char *names = (char *)(offsets + imports + exports);
    if (imports != 1 || strcmp(names, "twice")) return 2;
    char *code = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int32_t (*import)(int32_t) = twice;
    memcpy(code, names + file[6], size);
    memcpy(code + offsets[0], &import, sizeof import);
    mprotect(code, size, PROT_READ | PROT_EXEC);
    printf("%d", ((int32_t (*)(int32_t))(code + offsets[imports]))(3));
    return 0;
}
