// What a radix sort of ids needs beside the counting sort of stages.h.
#pragma once
#include "values.h"

// out[i] = `width` bits, from bit `shift` up, of how far value i's key lies above `least`, or of
// `ceiling` if that is less.
struct Digits {
  u16* out;
  Values values;
  i64 least;
  u64 ceiling;
  u64 shift;
  u64 width;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    values.load(first, lanes, key);
    const u64 mask = (1ull << width) - 1;
    EACH_LANE out[first + lane] = (u16)(smaller((u64)key[lane] - (u64)least, ceiling) >> shift & mask);
  }
};
