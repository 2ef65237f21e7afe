// Unpacks a quantized matrix in one pass, with the same bits as `codes.unpack` gives.
//
// A block takes part of one row, and a thread COUNT neighbouring numbers of it. Those must share a
// group and a run of each plane. LOW_WIDTH and HIGH_WIDTH are the planes' bits, and ITEM is the
// struct that rounds to the result's type. It includes nothing, so it needs no CUDA toolkit.

struct float32 {
  float bits;
  __device__ void set(float number) { bits = number; }
};

struct bfloat16 {
  unsigned short bits;
  // To the nearest, and ties to even. No number is a NaN.
  __device__ void set(float number) {
    unsigned wide = __float_as_uint(number);
    bits = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
};

struct float16 {
  unsigned short bits;
  __device__ void set(float number) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number)); }
};

struct alignas(COUNT * sizeof(ITEM)) Neighbours {
  ITEM items[COUNT];
};

// Adds a plane's bits to the codes, and returns where the plane ends.
__device__ const unsigned char* add_plane(
    unsigned* codes, const unsigned char* plane, unsigned width, unsigned done_bits,
    unsigned column, unsigned columns) {
  unsigned length = (columns * width + 7) / 8, shift = column / length * width;
  const unsigned char* bytes = plane + column % length;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) codes[i] |= (bytes[i] >> shift & ((1 << width) - 1)) << done_bits;
  return plane + length;
}

extern "C" __global__ void unpack(
    const unsigned char* __restrict__ records, ITEM* __restrict__ out, int row_bytes, int columns,
    int group_size, int groups, int is_symmetric) {
  unsigned column = (blockIdx.y * blockDim.x + threadIdx.x) * COUNT, codes[COUNT] = {};
  if (column >= columns) return;
  const unsigned char* record = records + (size_t)blockIdx.x * row_bytes;
  const unsigned char* tail = add_plane(codes, record, LOW_WIDTH, 0, column, columns);
#if HIGH_WIDTH
  tail = add_plane(codes, tail, HIGH_WIDTH, LOW_WIDTH, column, columns);
#endif
  unsigned group = column / group_size;
  float scale = __uint_as_float((tail[group] << 19) + (record[row_bytes - 1] << 23));
  float zero = (is_symmetric ? 128 : tail[groups + group]) * ((1 << (LOW_WIDTH + HIGH_WIDTH)) / 256.f);
  Neighbours found;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) found.items[i].set((codes[i] - zero) * scale);
  *(Neighbours*)(out + (size_t)blockIdx.x * columns + column) = found;
}
