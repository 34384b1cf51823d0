// The kernels for a CPU, as a C library for ctypes: tiles of 256 items, on short-lived threads, so
// that nothing outlives a call or has to survive a fork.
#include <exception>
#include <thread>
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

#if defined(__x86_64__)
template <class Kernel>
__attribute__((target("avx2,bmi2"))) void run_avx2(const Kernel* kernel, u64 first, u64 end) {
  run_tiles(*kernel, first, end);
}

template <class Kernel> auto best_for_this_cpu() {
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  return avx2 ? run_avx2<Kernel> : run_baseline<Kernel>;
}
#else
template <class Kernel> auto best_for_this_cpu() { return run_baseline<Kernel>; }
#endif

template <class Kernel> void launch(const void* arguments, u64 count, u64 threads) {
  Kernel kernel;
  __builtin_memcpy(&kernel, arguments, sizeof kernel);
  const auto run = best_for_this_cpu<Kernel>();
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

#define WRAP(name, Kernel)                                                       \
  EXPORT void gpusampler_##name(const void* arguments, u64 count, u64 threads) { \
    launch<Kernel>(arguments, count, threads);                                   \
  }

EACH_KERNEL(WRAP)

// Lets the loader refuse a library that was built from other sources.
EXPORT u64 gpusampler_source_hash() { return SOURCE_HASH; }
