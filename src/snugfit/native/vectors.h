/* Vectors of `LANES` floats, in the compiler's own notation, and a few functions of them. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "native.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

#if LANES == 16
#define ZIPPED(n) \
    n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, n + 4, n + 20, n + 5, n + 21, n + 6, \
        n + 22, n + 7, n + 23
#elif LANES == 8
#define ZIPPED(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#else
#define ZIPPED(n) n, n + 4, n + 1, n + 5
#endif
#ifdef __clang__
#define ZIP(a, b, n) __builtin_shufflevector(a, b, ZIPPED(n))
#else
#define ZIP(a, b, n) __builtin_shuffle(a, b, (Words){ZIPPED(n)})
#endif

INLINE Int size_of(Int type) { return 4 >> type; }

INLINE Floats all(float number) { return number - (Floats){0}; }

INLINE Floats where(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}

INLINE Floats larger(Floats a, Floats b) { return where(a > b, a, b); }

INLINE Ints lane_numbers(void) {
    Ints numbers;
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE float total_of(Floats x) {
    float total = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

INLINE bool is_all_zero(Words x) {
    x <<= 1;
    return !memcmp(&x, &(Words){0}, sizeof x);
}

INLINE Floats root_of(Floats x) {
    UNROLLED for (int lane = 0; lane < LANES; lane++) x[lane] = sqrtf(x[lane]);
    return x;
}

INLINE void transpose(Words rows[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        Words zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
            zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

INLINE Words widened(Halves x) {
#if LANES == 16
    return (Words)_mm512_cvtepu16_epi32((__m256i)x);
#elif LANES == 8
    return (Words)_mm256_cvtepu16_epi32((__m128i)x);
#else
    return __builtin_convertvector(x, Words);
#endif
}

/* The nearest bfloat16 numbers, as floats. */
INLINE Floats rounded(Floats x) {
#if PAIR == 2
    return (Floats)(widened((Halves)_mm512_cvtneps_pbh((__m512)x)) << 16);
#else
    Words bits = (Words)x;
    bits = (bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000;
    return where(x == x, (Floats)bits, all(NAN));
#endif
}

INLINE Halves narrowed(Floats x) {
#if PAIR == 2
    return (Halves)_mm512_cvtneps_pbh((__m512)x);
#else
    return __builtin_convertvector((Words)rounded(x) >> 16, Halves);
#endif
}

/* Reads only so many `bytes`, or a whole vector's, and gives zeros for the rest. */
INLINE Words load_bytes(const char *source, Int bytes) {
    if (bytes >= 4 * LANES) return *(const Words *)source;
#if LANES == 16
    return (Words)_mm512_maskz_loadu_epi8(bytes > 0 ? ~0ull >> (64 - bytes) : 0, source);
#else
    Words words = {0};
    memcpy(&words, source, MAX(bytes, 0));
    return words;
#endif
}

/* At most `count` elements. */
INLINE Floats load(const char *source, Int type, Int count) {
    if (type == FLOAT32) return (Floats)load_bytes(source, 4 * count);
    if (type == BYTE) {
        Words words = count >= LANES ? (Words){0} : load_bytes(source, count);
        Bytes bytes = *(const Bytes *)(count >= LANES ? source : (const char *)&words);
        return __builtin_convertvector((Ints)widened(__builtin_convertvector(bytes, Halves)),
                                       Floats);
    }
    if (count >= LANES) return (Floats)(widened(*(const Halves *)source) << 16);
    Words words = load_bytes(source, 2 * count);
    return (Floats)(widened(*(const Halves *)&words) << 16);
}

static __attribute__((noinline)) void store_some(char *target, Int type, Int count, Floats x) {
    Halves halves = narrowed(x);
    memcpy(target, type == FLOAT32 ? (void *)&x : &halves, count * size_of(type));
}

INLINE void store(char *target, Int type, Int count, Floats x) {
    if (count < LANES) store_some(target, type, count, x);
    else if (type == FLOAT32) *(Floats *)target = x;
    else *(Halves *)target = narrowed(x);
}

/* To about one unit in the last place. It is 0 below -87, and does not rise beyond 88. */
INLINE Floats exponential(Floats given) {
    Floats x = where(given > 88, all(88), given);
    Floats shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
    Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Floats sum = rest * (1.f / 720) + 1.f / 120;
    sum = ((((sum * rest + 1.f / 24) * rest + 1.f / 6) * rest + 0.5f) * rest + 1) * rest + 1;
    return where(given < -87, all(0), sum * (Floats)(((Words)shifted + 127) << 23));
}

/* The normal distribution's cumulative function, by Abramowitz and Stegun's formula 7.1.26. */
INLINE Floats normal(Floats x) {
    Floats distance = larger(x, -x) * 0.70710678f, t = 1 / (1 + 0.3275911f * distance);
    Floats sum = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    Floats tail = 0.5f * (sum * t + 0.254829592f) * t * exponential(-distance * distance);
    return where(x > 0, 1 - tail, tail);
}
