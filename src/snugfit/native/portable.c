#define NAME portable
#define LANES 4
#define VECTORS 2
#define PAIR 1
#include "kernels.h"
