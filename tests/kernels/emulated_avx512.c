/* The kernels for AVX-512 with its four intrinsics in plain C, so that any CPU can test them. */

#include <stdlib.h>
#include <string.h>

#include "native.h"

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));

static inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
    return __builtin_convertvector(x, __m512i);
}

static inline __m256i _mm512_cvtneps_pbh(__m512 x) {
    __m512i bits = (__m512i)x, is_nan = (__m512i)(x != x);
    bits = (bits + ((0x7fff + ((bits >> 16) & 1)) & ~is_nan)) | (is_nan & 0x400000);
    return __builtin_convertvector(bits >> 16, __m256i);
}

static inline __m512i _mm512_maskz_loadu_epi8(uint64_t mask, const char *source) {
    __m512i found = {0};
    for (int i = 0; i < 64; i++) ((char *)&found)[i] = mask >> i & 1 ? source[i] : 0;
    return found;
}

static inline __m512 _mm512_dpbf16_ps(__m512 total, __m512bh left, __m512bh right) {
    __m512i a = (__m512i)left, b = (__m512i)right;
    total += (__m512)(a & 0xffff0000) * (__m512)(b & 0xffff0000);
    return total + (__m512)(a << 16) * (__m512)(b << 16);
}

Int thread_count(void) { return 2; }

bool in_parallel(void (*work)(const void *, Int, char *), const void *job, Int tasks, Int bytes) {
    char *scratch = malloc(bytes);
    for (Int task = 0; task < tasks; task++) work(job, task, memset(scratch, 0xff, bytes));
    free(scratch);
    return true;
}

#define NAME emulated
#define LANES 16
#define VECTORS 4
#include "kernels.h"
