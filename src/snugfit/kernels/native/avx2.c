#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define NAME avx2
#define LANES 8
#define VECTORS 2
#define PAIR 1
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
