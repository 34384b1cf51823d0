// Searches in sorted tables, for all lanes in step and with no branch on the data.
#pragma once
#include "base.h"

// Moves each slot on to the first entry for which precedes(entry, lane) is false. That must be one of
// slot .. slot + left. A lane that has found it stays there while the others finish.
template <int L, class Test> INLINE void bisect(u64 (&slot)[L], u64 (&left)[L], int lanes, const Test& precedes) {
  u64 longest = 0;
  EACH_LANE longest |= left[lane];
  for (; longest; longest /= 2) {
    EACH_LANE {
      const u64 half = left[lane] / 2;
      slot[lane] += (left[lane] - half) & (0 - (u64)precedes(slot[lane] + half, lane));
      left[lane] = half;
    }
  }
}

// A short cut into ascending `entries`, which leaves few of them to search: bounds[g] is the first
// entry that is at least low + g * 2^shift. It covers `low` to `high`, and clamps other numbers.
struct Guide {
  const i64* entries;
  const u64* bounds;
  i64 low;
  i64 high;
  u64 shift;

  // slot = the first entry that is at least x. There must be one. LARGE tables miss the cache.
  template <bool LARGE, int L> INLINE void find(const i64 (&x)[L], int lanes, u64 (&slot)[L]) const {
    u64 left[L];
    EACH_LANE slot[lane] = ((u64)smaller(larger(x[lane], low), high) - (u64)low) >> shift;
    if (LARGE) EACH_LANE prefetch(bounds + slot[lane]);
    EACH_LANE {
      const u64 first = bounds[slot[lane]], last = bounds[slot[lane] + 1];
      slot[lane] = first;
      left[lane] = last - first;
      if (LARGE) prefetch(entries + first), prefetch(entries + last);
    }
    bisect(slot, left, lanes, [&](u64 i, int lane) { return entries[i] < x[lane]; });
  }
};

// out[g] = bounds[g] of a guide from 1 to `high` into n entries, of which the last is at least `high`.
struct FindBounds {
  u64* out;
  const i64* entries;
  u64 n;
  u64 high;
  u64 shift;

  template <int L> INLINE void run(u64 first, int lanes) const {
    // Only the first and the last lane search. One pass over the entries between them finds the rest.
    u64 ends[2] = {0, 0}, left[2] = {n - 1, n - 1}, bound[L];
    bisect(ends, left, L == 1 ? 1 : 2, [&](u64 i, int end) {
      return (u64)entries[i] < smaller(((first + end * (lanes - 1)) << shift) + 1, high);
    });
    u64 least = ends[L > 1];
    EACH_LANE bound[lane] = least;
    for (u64 i = least; i-- > ends[0];) bound[(((u64)entries[i] - 1) >> shift) - first] = i;
    for (int lane = lanes; lane--;) out[first + lane] = least = smaller(least, bound[lane]);
  }
};
