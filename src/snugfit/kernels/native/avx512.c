#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define NAME avx512
#define LANES 16
#define VECTORS 4
#define PAIR 1
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
