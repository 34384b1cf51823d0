// Weighted draws from integer weights, so that no float sum decides an index.
#pragma once
#include "philox.h"
#include "positions.h"
#include "search.h"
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
// `digits` may be null. If not, it has the 16 bits of each sum less 1 that follow those which the guide
// goes by, and then 32 spare entries. They are a quarter of the memory, and nearly always decide.
struct DrawWeighted {
  i64* out;
  RankSlice rank_slice;
  u64 seed;
  u64 domain;
  Guide sums;
  u64 total;
  Ids order;
  const u16* digits;

  template <int L> INLINE void find_by_digits(const i64 (&x)[L], int lanes, u64 (&slot)[L]) const {
    constexpr u16 SCAN = L == 1 ? 0 : 32;  // a CPU compares this many at once
    constexpr int AHEAD = 12;
    u64 last[L];
    EACH_LANE prefetch(sums.bounds + ((u64)(x[lane] - 1) >> sums.shift));
    EACH_LANE {
      const u64* bounds = sums.bounds + ((u64)(x[lane] - 1) >> sums.shift);
      slot[lane] = bounds[0], last[lane] = bounds[1];
    }
    EACH_LANE {
      const int later = smaller(lane + AHEAD, lanes - 1);
      prefetch(digits + slot[later]), prefetch(digits + slot[later] + SCAN - 1);
      const u16 wanted = (u16)((u64)(x[lane] - 1) >> (sums.shift - 16));
      u64 at[1] = {slot[lane]}, left[1] = {last[lane] - slot[lane]};
      while (left[0] > SCAN) {
        const u64 half = left[0] / 2;
        at[0] += (left[0] - half) & (0 - (u64)(digits[at[0] + half] < wanted));
        left[0] = half;
      }
      u16 below = 0;
      AS_VECTORS for (u16 i = 0; i != SCAN; ++i) below += (i < (u16)left[0]) & (digits[at[0] + i] < wanted);
      at[0] += below;
      if (digits[at[0]] == wanted) {
        left[0] = last[lane] - at[0];
        bisect(at, left, 1, [&](u64 i, int) { return sums.entries[i] < x[lane]; });
      }
      slot[lane] = at[0];
    }
  }

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 position[L], slot[L];
    i64 x[L];
    rank_slice.locate(first, lanes, position);
    RandomWords<L> words;
    EACH_LANE words.set_counter(lane, domain, position[lane]);
    words.generate(seed, lanes);
    EACH_LANE x[lane] = (i64)multiply_high(words.low(lane), total) + 1;
    if (digits) find_by_digits(x, lanes, slot);
    else sums.find<true>(x, lanes, slot);
    order.look_up(slot, lanes);
    EACH_LANE out[first + lane] = (i64)slot[lane];
  }
};
