#ifdef __x86_64__
#define NAME avx512_bfloat16
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,fma"
#define LANES 16
#define VECTORS 4
#define PAIR 2
#include "kernels.h"
#endif
