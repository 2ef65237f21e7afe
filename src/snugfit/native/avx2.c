#ifdef __x86_64__
#define NAME avx2
#define TARGET "avx2,fma"
#define LANES 8
#define VECTORS 2
#define PAIR 1
#include "kernels.h"
#endif
