// From metric values to clusters: find percentiles, find the stage that unlocks each sample, and
// sort the sample ids by stage.
#pragma once
#include "permute.h"
#include "search.h"
#include "values.h"

// Ascending points in the order of samples by (key, tie). A sample's tie is the image of its id
// under `tie_order`; with no `ties`, the keys alone are compared.
struct Cutoffs {
  const i64* keys;
  const i64* ties;
  u64 number;
  Permutation tie_order;

  // below[lane] = the number of cutoffs that exclude the sample.
  template <int L>
  INLINE void rank(u64 first, int lanes, const i64 (&key)[L], u64 (&tie)[L], u32 (&below)[L]) const {
    if (!ties) {
      count_preceding(number, lanes, below, [&](u32 i, int lane) -> u32 { return keys[i] < key[lane]; });
      return;
    }
    EACH_LANE tie[lane] = first + lane;
    tie_order.apply(tie, lanes);
    count_preceding(number, lanes, below, [&](u32 i, int lane) -> u32 {
      return (keys[i] < key[lane]) | ((keys[i] == key[lane]) & (ties[i] < (i64)tie[lane]));
    });
  }
};

// One pass of a radix select. Interval i runs from lows[i] to cutoff i: in keys, or, if the cutoffs
// have ties, in the ties of one key. Each is cut into 2^bits buckets of width 2^shift, and the
// samples in them are counted. `counts` has `rows` copies, so that workers seldom meet.
struct Histogram {
  i64* counts;
  u64 rows;
  Values values;
  u64 n;
  u64 workers;
  Cutoffs highs;
  const i64* lows;
  u64 bits;
  u64 shift;

  template <int L> INLINE void run(u64 first, int count) const {
    for (u64 worker = first; worker < first + count; ++worker) {
      i64* row = counts + ((u32)worker % (u32)rows) * (highs.number << bits);
      EACH_TILE(worker, workers, n) {
        i64 key[L];
        u64 tie[L];
        u32 interval[L];
        values.load(tile, lanes, key);
        highs.rank(tile, lanes, key, tie, interval);
        EACH_LANE {
          const u64 i = interval[lane];
          if (i == highs.number || (highs.ties && key[lane] != highs.keys[i])) continue;
          const i64 x = highs.ties ? (i64)tie[lane] : key[lane];
          if (x >= lows[i]) increment(row + (i << bits) + (((u64)x - (u64)lows[i]) >> shift));
        }
      }
    }
  }
};

// Raises stage[i] to the first stage at which one metric admits sample i. stage_of has an entry for
// each cutoff, and a last one for samples that none admits.
struct Unlock {
  u16* stage;
  Values values;
  Cutoffs cutoffs;
  const i64* stage_of;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    u64 tie[L];
    u32 below[L];
    values.load(first, lanes, key);
    cutoffs.rank(first, lanes, key, tie, below);
    EACH_LANE stage[first + lane] = larger(stage[first + lane], (u16)stage_of[below[lane]]);
  }
};

// A counting sort gives each worker `chunk` samples in a row and its own row of counters, so it is
// stable, and its result does not depend on the number of workers.
struct Chunks {
  const u16* stage;
  u64 n;
  u64 chunk;
  i64* counters;
  u64 columns;

  INLINE u64 end(u64 worker) const { return smaller(n, (worker + 1) * chunk); }
};

// Counts worker w's samples by stage, in row w + 1.
struct CountStages {
  Chunks chunks;

  template <int L> INLINE void run(u64 first, int count) const {
    const Chunks c = chunks;
    for (u64 worker = first; worker < first + count; ++worker) {
      i64* row = c.counters + (worker + 1) * c.columns;
      for (u64 id = worker * c.chunk, end = c.end(worker); id < end; ++id) ++row[c.stage[id]];
    }
  }
};

// Writes each id to its stage's range of `order`, which begins at starts[stage]; a negative start
// leaves the stage out. Row w of the counters must hold the counts of all earlier workers.
struct PlaceIds {
  Chunks chunks;
  const i64* starts;
  Ids order;
  u64 capacity;

  template <int L> INLINE void run(u64 first, int count) const {
    const PlaceIds k = *this;
    for (u64 worker = first; worker < first + count; ++worker) {
      i64* row = k.chunks.counters + worker * k.chunks.columns;
      for (u64 id = worker * k.chunks.chunk, end = k.chunks.end(worker); id < end; ++id) {
        const u16 stage = k.chunks.stage[id];
        if (k.starts[stage] < 0) continue;
        const u64 slot = (u64)(k.starts[stage] + row[stage]++);
        if (slot < k.capacity) k.order.store(slot, id);
      }
    }
  }
};

// The inverse of a list of n ids: places[id] = where the id stands, counted from 1. Ids outside
// 0 .. n - 1 are skipped.
struct InvertIds {
  Ids places;
  Values ids;
  u64 n;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    ids.load(first, lanes, key);
    EACH_LANE {
      const u64 id = (u64)key[lane] ^ ids.bias();
      if (id < n) places.store(id, first + lane + 1);
    }
  }
};
