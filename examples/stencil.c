/* An OpenMP offload library, as a code generator such as Devito would write it. */
#include <stddef.h>

static char field[1 << 20], workspace[1 << 28];

/* Maps the next part of the workspace to the device. Only if `tidy` does it unmap it again. */
void apply_with_scratch(size_t size, int tidy) {
    static size_t calls;
    char *scratch = workspace + calls++ * size % sizeof workspace;
#pragma omp target enter data map(alloc : scratch[0 : size])
#pragma omp target
    scratch[0] = 1;
    if (tidy) {
#pragma omp target exit data map(delete : scratch[0 : size])
    }
}

/* Correct: it copies the start of the field to the device and back. */
void apply(size_t size) {
#pragma omp target map(tofrom : field[0 : size])
    field[0]++;
}
