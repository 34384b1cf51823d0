// Weighted draws from integer weights, so that no float sum decides an index.
#pragma once
#include "buckets.h"
#include "philox.h"
#include "positions.h"
#include "values.h"

// A non-negative double, given by its bits, is significand * 2^(exponent - 1075).
INLINE i64 exponent_of(u64 bits) { return larger<i64>((i64)(bits >> 52), 1); }
INLINE u64 significand_of(u64 bits) { return bits - ((u64)(exponent_of(bits) - 1) << 52); }

// out[i] = ceil(weight i * 2^power), which is at least 1 for a positive weight, and totals[w] = the
// sum of worker w's part. `out` may be null. The caller picks a power at which the sum fits.
struct ScaleWeights {
  u64* out;
  u64* totals;
  Values weights;
  u64 n;
  u64 workers;
  i64 power;

  template <int L> INLINE void run(u64 first, int count) const {
    const i64 offset = power - 1075;
    for (u64 worker = first; worker < first + count; ++worker) {
      u64 total = 0;
      EACH_TILE(worker, workers, n) {
        i64 x[L];
        weights.load(tile, lanes, x);
        EACH_LANE {
          const i64 shift = exponent_of((u64)x[lane]) + offset;
          const u64 up = (u64)smaller<i64>(larger<i64>(shift, 0), 63);
          const u64 down = (u64)smaller<i64>(larger<i64>(-shift, 0), 63);
          const u64 exact = significand_of((u64)x[lane]) << up;
          x[lane] = exact ? (i64)(((exact - 1) >> down) + 1) : 0;
          total += (u64)x[lane];
        }
        if (out) EACH_LANE out[tile + lane] = (u64)x[lane];
      }
      totals[worker] = total;
    }
  }
};

// out[i] = the id of the first slot whose running sum exceeds a uniform number below `total`.
// It searches the sums by their buckets, if it has any, and else by their guide.
struct DrawWeighted {
  i64* out;
  RankSlice rank_slice;
  u64 seed;
  u64 domain;
  Guide sums;
  u64 total;
  Ids order;
  Buckets buckets;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 position[L], slot[L];
    i64 x[L];
    rank_slice.locate(first, lanes, position);
    RandomWords<L> words;
    EACH_LANE words.set_counter(lane, domain, position[lane]);
    words.generate(seed, lanes);
    EACH_LANE x[lane] = (i64)multiply_high(words.low(lane), total) + 1;
    if (buckets.table) buckets.find(sums.entries, x, lanes, slot);
    else sums.find<true>(x, lanes, slot);
    order.look_up(slot, lanes);
    EACH_LANE out[first + lane] = (i64)slot[lane];
  }
};
