"""Compiles a CUDA kernel for the simulated GPU as plain C++, which runs a thread at a time."""

import ctypes

import simulated_graphs
import simulator
import torch

_PRELUDE = """
#include <bit>
#include <cstddef>
#define __device__
#define __global__
#define __float_as_uint(number) std::bit_cast<unsigned>(number)
#define __uint_as_float(bits) std::bit_cast<float>(bits)
#define asm(...) bits = std::bit_cast<unsigned short>(_Float16(number))
struct Index { unsigned x, y; } blockIdx, blockDim, threadIdx;
"""
_LAUNCHER = """
template <typename... Parameters>
void call(void (*kernel)(Parameters...), const size_t* given) {
  struct InOrder { InOrder(void (*f)(Parameters...), Parameters... all) { f(all...); } };
  InOrder{kernel, (Parameters)*given++...};
}
extern "C" void launch(unsigned wide, unsigned high, unsigned threads, const size_t* given) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < wide; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < high; ++blockIdx.y)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) call(KERNEL, given);
}
"""


def compile_kernel(source, name):
    library = simulator.library_of(_PRELUDE + source + _LAUNCHER.replace("KERNEL", name))

    def run(grid, block, args):
        for tensor in filter(torch.is_tensor, args):
            # So that a race with another stream is seen.
            tensor.view(torch.uint8).amax()
        numbers = [
            simulator.do("host address", a.data_ptr()) if torch.is_tensor(a) else a for a in args
        ]
        library.launch(*grid[:2], block[0], (ctypes.c_size_t * len(args))(*numbers))

    def launch(grid, block, args):
        if not simulated_graphs.capturing:
            return run(grid, block, args)
        written = [*filter(torch.is_tensor, args)]
        return simulated_graphs.capturing[-1].record(run, (grid, block, args), {}, written)

    return launch
