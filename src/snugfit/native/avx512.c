#ifdef __x86_64__
#define NAME avx512
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma"
#define LANES 16
#define VECTORS 4
#define PAIR 1
#include "kernels.h"
#endif
