/* The host side of a CUDA extension, as nvcc would write it. */
#include <stddef.h>

typedef struct { unsigned x, y, z; } dim3;
int cudaMalloc(void **, size_t), cudaFree(void *), cudaMemcpy(void *, const void *, size_t, int);
int cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, void *);
int cudaMallocArray(void **, const void *, size_t, size_t, unsigned);

static void kernel(void) {}

int select_rows(void) {
    void *scratch;
    int count;
    dim3 one = {1, 1, 1};
    return cudaMalloc(&scratch, 256 << 20) || cudaLaunchKernel(kernel, one, one, NULL, 0, NULL) ||
           cudaMemcpy(&count, scratch, sizeof count, 2) || cudaFree(scratch);
}

int use_a_texture(void) {
    void *array;
    int format[5] = {32};
    return cudaMallocArray(&array, format, 16, 16, 0);
}
