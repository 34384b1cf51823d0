// Random sort keys whose order is that of weighted draws without replacement.
#pragma once
#include "weights.h"

// out[i] = a number that rises with E / weight i, where E is exponential; it is highest for weight zero.
//
// E is -ln of a uniform number 2^-k * (1 - x), where k counts leading zero bits and x is at most a half.
// The logarithm is a series in integers, since no two libraries round `log` alike.
struct WaitingTimes {
  i64* out;
  Values weights;
  u64 seed;
  u64 domain;

  // The sum of x^(j - K) / j for j from K to 32, times 2^63.
  template <u64 K, int L> static INLINE void series(const u64 (&x)[L], int lanes, u64 (&sum)[L]) {
    if constexpr (K < 32) series<K + 1>(x, lanes, sum);
    EACH_LANE sum[lane] = TOP_BIT / K + (K < 32 ? multiply_high(sum[lane], x[lane]) : 0);
  }

  template <int L> INLINE void run(u64 first, int lanes) const {
    constexpr u64 LN_2 = 0x162E42FEFA39EF3;  // times 2^57, like E
    i64 weight[L];
    u64 x[L], sum[L];
    weights.load(first, lanes, weight);
    RandomWords<L> words;
    EACH_LANE words.set_counter(lane, domain, first + lane);
    words.generate(seed, lanes);
    EACH_LANE x[lane] = words.low(lane) >> 1;
    series<1>(x, lanes, sum);
    EACH_LANE {
      const u64 halvings = 64 - bit_length(words.high(lane) | 1);
      const i64 time = (i64)(halvings * LN_2 + (multiply_high(sum[lane], x[lane]) >> 6) + 1);
      const double ratio = (double)time / (double)(i64)larger<u64>(significand_of((u64)weight[lane]), 1);
      const i64 key = (bits_of(ratio) >> 2) + ((2047 - exponent_of((u64)weight[lane])) << 50);
      out[first + lane] = weight[lane] ? key : (i64)(TOP_BIT - 1);
    }
  }
};
