// What every kernel builds on: integer types, the few operations that CUDA and the host spell
// differently, and small argument types.
//
// A kernel is a struct of 8-byte fields, mirrored in gpusampler/backends/signatures.py, with a
// member `run<L>(first, lanes)` that handles items first .. first + lanes - 1, where lanes <= L.
// A GPU thread runs it with L = 1. The host runs it with L = 256, so that each EACH_LANE loop can
// be vectorised and its cache misses overlap. No kernel uses barriers or shared memory.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define EACH_LANE for (int lane = 0; lane < lanes; ++lane)

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define AS_VECTORS
INLINE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
INLINE int bit_length(u64 x) { return 64 - __clzll((i64)x); }
INLINE i64 bits_of(double x) { return __double_as_longlong(x); }
INLINE double double_of(i64 x) { return __longlong_as_double(x); }
INLINE void prefetch(const void*) {}
INLINE void increment(i64* counter) { atomicAdd((u64*)counter, 1ull); }
INLINE void raise_to(u64* slot, u64 value) { atomicMax(slot, value); }
INLINE void raise_to(u32* slot, u32 value) { atomicMax(slot, value); }
INLINE bool is_last_of(u32 expected, u32* arrived) {
  __threadfence();
  const bool last = atomicInc(arrived, expected - 1) == expected - 1;
  __threadfence();
  return last;
}
#else
#define INLINE inline __attribute__((always_inline))
// For a loop of 16, which GCC would otherwise unroll fully before it tries to vectorise.
#define AS_VECTORS _Pragma("GCC unroll 4")
INLINE u64 multiply_high(u64 a, u64 b) { return (u64)(((unsigned __int128)a * b) >> 64); }
INLINE int bit_length(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }
INLINE i64 bits_of(double x) { i64 bits; __builtin_memcpy(&bits, &x, 8); return bits; }
INLINE double double_of(i64 bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }
INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
// Not atomic: on the host, a counter or a slot belongs to one thread.
INLINE void increment(i64* counter) { ++*counter; }
template <class T> INLINE void raise_to(T* slot, T value) { if (*slot < value) *slot = value; }
// Counts an arrival. The last one clears the count, and sees all that the others wrote before theirs.
INLINE bool is_last_of(u32 expected, u32* arrived) {
  if (__atomic_add_fetch(arrived, 1, __ATOMIC_ACQ_REL) < expected) return false;
  *arrived = 0;
  return true;
}
#endif

template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T larger(T a, T b) { return a < b ? b : a; }

// Calls use(lane, table[slot[lane]]) for each lane. A CPU asks for each entry some lanes before its use,
// since it would drop most of a whole tile's requests.
template <class T, int L, class Use> INLINE void visit(T* table, const u64 (&slot)[L], int lanes, const Use& use) {
  constexpr int AHEAD = L == 1 ? 0 : 32;
  for (int lane = 0; lane < smaller(AHEAD, lanes); ++lane) prefetch(table + slot[lane]);
  EACH_LANE {
    if (L > 1 && lane + AHEAD < lanes) prefetch(table + slot[lane + AHEAD]);
    use(lane, table[slot[lane]]);
  }
}

// Division by multiplication, since a GPU has no 64-bit divide. Exact for x < 2^63.
struct Divisor {
  u64 value;
  u64 inverse;  // (2^64 - 1) / value

  // Returns x / value, and leaves x % value in x.
  INLINE u64 divide(u64& x) const {
    u64 quotient = multiply_high(x, inverse);
    x -= quotient * value;
    const u64 short_by = x >= value;
    x -= value & (0 - short_by);
    return quotient + short_by;
  }
};

// An array of sample ids, 4 or 8 bytes each. Without data, slot i holds id i.
struct Ids {
  void* data;
  u64 wide;

  template <int L> INLINE void look_up(u64 (&slot)[L], int lanes) const {
    if (!data) return;
    const auto take = [&](int lane, u64 id) { slot[lane] = id; };
    if (wide) visit((const u64*)data, slot, lanes, take);
    else visit((const u32*)data, slot, lanes, take);
  }

  INLINE u64 at(u64 slot) const { return !data ? slot : wide ? ((const u64*)data)[slot] : ((const u32*)data)[slot]; }

  INLINE void store(u64 slot, u64 id) const {
    if (wide) ((u64*)data)[slot] = id;
    else ((u32*)data)[slot] = (u32)id;
  }
};

// Loops over one worker's tiles of n items, as `tile` and `lanes`. Workers take tiles in turn, so on a
// GPU neighbouring threads read neighbouring items.
#define EACH_TILE(worker, workers, n)                                          \
  for (u64 tile = (worker) * L; tile < (n); tile += (workers) * L)             \
    if (const int lanes = (int)smaller<u64>(L, (n) - tile))
