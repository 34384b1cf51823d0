// Which positions of the global stream a rank takes.
#pragma once
#include "base.h"

// A rank takes `run` positions in a row out of every `stride`. Its j-th position is
// origin + (j / run) * stride + j % run, modulo 2^64, and item 0 of a launch is j = skip.
struct RankSlice {
  u64 skip;
  u64 origin;
  Divisor run;
  u64 stride;

  template <int L> INLINE void locate(u64 first, int lanes, u64 (&position)[L]) const {
    u64 within = skip + first;
    if (run.value == 1) {
      u64 next = origin + within * stride;
      EACH_LANE { position[lane] = next; next += stride; }
      return;
    }
    u64 start = origin + run.divide(within) * stride;
    EACH_LANE {
      position[lane] = start + within;
      if (++within == run.value) { within = 0; start += stride; }
    }
  }
};

// out[i] = the id in `order` at the rank's i-th position.
struct Positions {
  i64* out;
  RankSlice rank_slice;
  Ids order;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 position[L];
    rank_slice.locate(first, lanes, position);
    order.look_up(position, lanes);
    EACH_LANE out[first + lane] = (i64)position[lane];
  }
};
