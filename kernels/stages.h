// From metric values to clusters: find percentiles, find the stage that unlocks each sample, and
// sort the sample ids by stage.
#pragma once
#include "permute.h"
#include "search.h"
#include "values.h"

// Ascending points in the order of samples by (key, tie). A sample's tie is the image of its id under
// `tie_order`. The guide's entries are three rows of `number` + 1: keys, ties, and the next cutoff
// with a higher key. The last column admits every sample.
struct Cutoffs {
  Guide keys;
  u64 number;
  u64 by_ties;  // if 0, the keys alone are compared
  Permutation tie_order;

  // below = the number of cutoffs that exclude the sample. `tie` is set only where a cutoff has its key.
  template <int L>
  INLINE void rank(u64 first, int lanes, const i64 (&key)[L], u64 (&below)[L], u64 (&tie)[L]) const {
    keys.find<false>(key, lanes, below);
    if (!by_ties) return;
    int which[L], tied = 0;
    EACH_LANE {
      which[tied] = lane;
      tied += keys.entries[below[lane]] == key[lane];
    }
    if (!tied) return;
    lanes = L == 1 ? 1 : tied;
    const i64 *ties = keys.entries + number + 1, *higher = ties + number + 1;
    u64 image[L], slot[L], left[L];
    EACH_LANE {
      image[lane] = first + which[lane];
      slot[lane] = below[which[lane]];
      left[lane] = (u64)higher[slot[lane]] - slot[lane];
    }
    tie_order.apply(image, lanes);
    bisect(slot, left, lanes, [&](u64 i, int lane) {
      return (keys.entries[i] == key[which[lane]]) & (ties[i] < (i64)image[lane]);
    });
    EACH_LANE {
      below[which[lane]] = slot[lane];
      tie[which[lane]] = image[lane];
    }
  }
};

// One pass of a radix select. Interval i runs from lows[i] to cutoff i: in keys, or, if the cutoffs
// go by ties, in the ties of one key. Each is cut into 2^bits buckets of width 2^shift, and the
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
        u64 interval[L], tie[L];
        values.load(tile, lanes, key);
        highs.rank(tile, lanes, key, interval, tie);
        EACH_LANE {
          const u64 i = interval[lane];
          if (i == highs.number || (highs.by_ties && key[lane] != highs.keys.entries[i])) continue;
          const i64 x = highs.by_ties ? (i64)tie[lane] : key[lane];
          if (x >= lows[i]) increment(row + (i << bits) + (((u64)x - (u64)lows[i]) >> shift));
        }
      }
    }
  }
};

// Raises each sample's stage to the first at which one metric admits it. stage_of has an entry for
// each cutoff, and a last one for samples that none admits.
struct Unlock {
  u16* stage;
  Values values;
  Cutoffs cutoffs;
  const i64* stage_of;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    u64 below[L], tie[L];
    values.load(first, lanes, key);
    cutoffs.rank(first, lanes, key, below, tie);
    EACH_LANE {
      u16& own = stage[values.ids.at(first + lane)];
      own = larger(own, (u16)stage_of[below[lane]]);
    }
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
  Ids ids;  // which id stands at each place

  template <int L> INLINE void run(u64 first, int count) const {
    const PlaceIds k = *this;
    for (u64 worker = first; worker < first + count; ++worker) {
      i64* row = k.chunks.counters + worker * k.chunks.columns;
      for (u64 place = worker * k.chunks.chunk, end = k.chunks.end(worker); place < end; ++place) {
        const u16 stage = k.chunks.stage[place];
        if (k.starts[stage] < 0) continue;
        const u64 slot = (u64)(k.starts[stage] + row[stage]++);
        if (slot < k.capacity) k.order.store(slot, k.ids.at(place));
      }
    }
  }
};

// Sets marks[id] = 1 for each id of a list, and marks[n] = 1 for one outside 0 .. n - 1.
struct MarkIds {
  u8* marks;
  Values ids;
  u64 n;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    u64 id[L];
    ids.load(first, lanes, key);
    EACH_LANE id[lane] = smaller((u64)key[lane] ^ ids.bias(), n);
    visit(marks, id, lanes, [](int, u8& mark) { mark = 1; });
  }
};
