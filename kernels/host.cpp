// The kernels for a CPU, as a C library for ctypes: tiles of 256 items, on short-lived threads, so
// that nothing outlives a call or has to survive a fork.
#include <exception>
#include <thread>
#include <type_traits>
#include <vector>

#include "all.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int TILE = 256;

template <class Kernel> INLINE void run_tiles(const Kernel kernel, u64 first, u64 end) {
  for (; first < end; first += TILE) kernel.template run<TILE>(first, (int)smaller<u64>(TILE, end - first));
}

template <class Kernel> void run_baseline(const Kernel* kernel, u64 first, u64 end) {
  run_tiles(*kernel, first, end);
}

// The vector instructions that a launch may use. All give the same bits.
enum Vectors : u64 { BASELINE, AVX2, AVX512 };

#if defined(__x86_64__)
// Each build of a kernel adds to the time of an install, so only those that gain get a third.
template <class Kernel, class... Some> constexpr bool IS_ONE_OF = (std::is_same_v<Kernel, Some> || ...);
template <class Kernel>
constexpr bool GAINS_FROM_AVX512 = IS_ONE_OF<Kernel, Permute, Summarize, Digits, MarkIds, DrawWindows, ScaleWeights,
                                             FillBuckets, DrawWeighted, SumLevel, DrawTree>;

template <class Kernel>
__attribute__((target("avx2,bmi2"))) void run_avx2(const Kernel* kernel, u64 first, u64 end) {
  run_tiles(*kernel, first, end);
}

template <class Kernel>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,bmi2")))
void run_avx512(const Kernel* kernel, u64 first, u64 end) {
  run_tiles(*kernel, first, end);
}

Vectors vectors_of_this_cpu() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("bmi2")) return BASELINE;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return wide ? AVX512 : AVX2;
}

template <class Kernel> auto best_with(u64 vectors) {
  if constexpr (GAINS_FROM_AVX512<Kernel>) {
    if (vectors >= AVX512) return run_avx512<Kernel>;
  }
  return vectors >= AVX2 ? run_avx2<Kernel> : run_baseline<Kernel>;
}
#else
Vectors vectors_of_this_cpu() { return BASELINE; }
template <class Kernel> auto best_with(u64) { return run_baseline<Kernel>; }
#endif

template <class Kernel> void launch(const void* arguments, u64 count, u64 threads, u64 vectors) {
  Kernel kernel;
  __builtin_memcpy(&kernel, arguments, sizeof kernel);
  const auto run = best_with<Kernel>(vectors);
  const u64 each = (count + threads - 1) / threads;
  std::vector<std::thread> helpers;
  u64 first = 0;
  try {
    for (; first + each < count; first += each) helpers.emplace_back(run, &kernel, first, first + each);
  } catch (const std::exception&) {
    // No more threads to be had: this one does the rest.
  }
  run(&kernel, first, count);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

#define WRAP(name, Kernel)                                                                    \
  EXPORT void gpusampler_##name(const void* arguments, u64 count, u64 threads, u64 vectors) { \
    launch<Kernel>(arguments, count, threads, vectors);                                       \
  }

EACH_KERNEL(WRAP)

EXPORT int gpusampler_vectors() { return vectors_of_this_cpu(); }

// Lets the loader refuse a library that was built from other sources.
EXPORT u64 gpusampler_source_hash() { return SOURCE_HASH; }
