// The kernels for a GPU: one item a thread, in a grid-stride loop, so any grid gives the same result.
#include "all.h"

#define WRAP(name, Kernel)                                                                    \
  extern "C" __global__ void gpusampler_##name(const Kernel kernel, const u64 count) {        \
    const u64 threads = (u64)gridDim.x * blockDim.x;                                          \
    for (u64 item = (u64)blockIdx.x * blockDim.x + threadIdx.x; item < count; item += threads) \
      kernel.run<1>(item, 1);                                                                 \
  }

EACH_KERNEL(WRAP)
