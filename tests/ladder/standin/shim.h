// Lets a host compiler build the GPU's side of the kernels, and run a launch one thread at a time.
#define __CUDACC__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Dimensions { unsigned x; };
static Dimensions gridDim, blockDim, blockIdx, threadIdx;

typedef unsigned long long Word;
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned)((Word)a * b >> 32); }
inline Word __umul64hi(Word a, Word b) { return (Word)((unsigned __int128)a * b >> 64); }
inline int __clz(int x) { return x ? __builtin_clz((unsigned)x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll((Word)x) : 64; }
inline long long __double_as_longlong(double x) { long long y; __builtin_memcpy(&y, &x, 8); return y; }
inline double __longlong_as_double(long long x) { double y; __builtin_memcpy(&y, &x, 8); return y; }
inline Word atomicAdd(Word* slot, Word x) { const Word old = *slot; *slot += x; return old; }
inline unsigned atomicMax(unsigned* slot, unsigned x) { const unsigned old = *slot; if (old < x) *slot = x; return old; }
inline Word atomicMax(Word* slot, Word x) { const Word old = *slot; if (old < x) *slot = x; return old; }
inline unsigned atomicInc(unsigned* slot, unsigned most) { const unsigned old = *slot; *slot = old >= most ? 0 : old + 1; return old; }
inline void __threadfence() {}

// Runs thread first, first + step, first + 2 * step, ..., modulo the number of threads.
template <class Arguments>
void run_grid(void (*kernel)(Arguments, Word), const void* bytes, const Word* launch) {
  const Word count = launch[0], blocks = launch[1], block = launch[2], first = launch[3], step = launch[4];
  Arguments arguments;
  __builtin_memcpy(&arguments, bytes, sizeof arguments);
  gridDim.x = (unsigned)blocks;
  blockDim.x = (unsigned)block;
  for (Word i = 0; i < blocks * block; ++i) {
    const Word thread = (first + i * step) % (blocks * block);
    blockIdx.x = (unsigned)(thread / block);
    threadIdx.x = (unsigned)(thread % block);
    kernel(arguments, count);
  }
}
