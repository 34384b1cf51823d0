// Draws from clusters, with no state: a position's index follows from the window that it is in.
#pragma once
#include "permute.h"
#include "search.h"

// The clusters of one window. The guide's entries are five rows of `number`, and the first is each
// cluster's last slot in the window. A window with no clusters is a permutation of the whole pool.
struct Clusters {
  Guide last_slots;
  u64 number;
  u64 domain;  // of the first cluster's keys

  INLINE u64 row(int r, u64 c) const { return (u64)last_slots.entries[r * number + c]; }
  // Slot + shift = how many draws the cluster has given before this one.
  INLINE u64 shift(u64 c) const { return row(1, c); }
  // Where its members begin in the order of ids.
  INLINE u64 start(u64 c) const { return row(2, c); }
  INLINE Divisor size(u64 c) const { return {row(3, c), row(4, c)}; }

  // Turns slots of the window into slots of the order. Draw k of a cluster is member k % size of
  // lap k / size, and each lap has its own permutation.
  template <int L> INLINE void pick(u64 seed, u64 (&x)[L], int lanes) const {
    i64 slot[L];
    u64 cluster[L];
    EACH_LANE slot[lane] = (i64)x[lane];
    last_slots.find<false>(slot, lanes, cluster);
    Permutations<L> laps;
    EACH_LANE {
      const u64 c = cluster[lane];
      x[lane] += shift(c);
      laps.key.set_counter(lane, domain + c, size(c).divide(x[lane]));
      laps.set_size(lane, size(c).value);
    }
    laps.key.generate(seed, lanes);
    laps.apply(x, lanes);
    EACH_LANE x[lane] += start(cluster[lane]);
  }
};

// out[i] = the id at the rank's i-th position, in windows of one length that follow each other from
// position `start`. The rank slice counts from `start`, and each window is keyed by its first position.
struct DrawWindows {
  i64* out;
  RankSlice rank_slice;
  u64 seed;
  u64 domain;
  u64 start;
  Divisor length;
  Clusters clusters;
  Ids order;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 x[L];
    rank_slice.locate(first, lanes, x);
    u64 head = x[0];
    const u64 passed = length.divide(head) * length.value;
    if (L == 1 || x[lanes - 1] - passed < length.value) {
      Permutations<1> window;
      window.key.set_counter(0, domain, start + passed);
      window.key.generate(seed, 1);
      window.set_size(0, length.value);
      EACH_LANE x[lane] -= passed;
      window.apply(x, lanes);
    } else {
      Permutations<L> windows;
      EACH_LANE {
        windows.key.set_counter(lane, domain, start + length.divide(x[lane]) * length.value);
        windows.set_size(lane, length.value);
      }
      windows.key.generate(seed, lanes);
      windows.apply(x, lanes);
    }
    if (clusters.number) clusters.pick(seed, x, lanes);
    order.look_up(x, lanes);
    EACH_LANE out[first + lane] = (i64)x[lane];
  }
};
