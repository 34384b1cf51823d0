// What sorting ids by their values needs beside the counting sort of stages.h.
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

// out[i] = whether value i equals the one before, so that the zeros show where sorted values change.
struct FlagRepeats {
  u16* out;
  Values values;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L], before[1];
    values.load(first, lanes, key);
    values.load(first - (first > 0), 1, before);
    EACH_LANE out[first + lane] = first + lane > 0 && key[lane] == (lane ? key[lane - 1] : before[0]);
  }
};

// out[i] = the key of value i.
struct GatherKeys {
  i64* out;
  Values values;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    values.load(first, lanes, key);
    EACH_LANE out[first + lane] = key[lane];
  }
};
