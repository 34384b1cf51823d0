// Dealing items to ranks by their cost, so that the ranks finish together.
#pragma once
#include "permute.h"
#include "search.h"

// out[i] = the length of the sample with index i. A source's lengths are in one array with all others'.
struct FindLengths {
  enum Word { END, BASE, PLACE, STRIDE, SOURCE_WORDS };  // with a stride of 0, one length serves all samples

  i64* out;
  const u64* indices;
  const u64* sources;
  u64 count;
  const void* lengths;
  u64 wide;  // 4 bytes each, and not 2

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 at[L], left[L];
    EACH_LANE at[lane] = 0, left[lane] = count - 1;
    bisect(at, left, lanes, [&](u64 i, int lane) { return sources[SOURCE_WORDS * i + END] <= indices[first + lane]; });
    EACH_LANE {
      const u64* source = sources + SOURCE_WORDS * at[lane];
      at[lane] = source[PLACE] + (indices[first + lane] - source[BASE]) * source[STRIDE];
    }
    EACH_LANE out[first + lane] = wide ? ((const u32*)lengths)[at[lane]] : ((const u16*)lengths)[at[lane]];
  }
};

// out[i] = which of some drawn stretches' items stands in the rank's i-th slot. `order` sorts each stretch.
//
// A stretch's sorted items are cut into steps, which come in a keyed order. A step's are dealt round the
// ranks, there and back, so that neighbours in cost are in one micro-batch.
struct DealSorted {
  i64* out;
  const u64* order;
  RankSlice rank_slice;
  Divisor batch;    // items in a rank's batch
  Divisor ranks;
  Divisor batches;  // of one rank in a step
  Divisor steps;    // in a stretch
  u64 position;     // the items of the whole run before the first stretch
  u64 seed;
  u64 domain;

  template <int L> INLINE void run(u64 first, int lanes) const {
    const u64 items = batch.value * ranks.value * batches.value;
    u64 slot[L], step[L], start[L];
    Permutations<L> shuffles;
    rank_slice.locate(first, lanes, slot);
    EACH_LANE {
      u64 rank = batch.divide(slot[lane]), micro_batch = ranks.divide(rank);
      step[lane] = batches.divide(micro_batch);
      start[lane] = steps.divide(step[lane]) * steps.value * items;
      const u64 round = micro_batch * batch.value + slot[lane];
      slot[lane] = round * ranks.value + (round & 1 ? ranks.value - 1 - rank : rank);
      shuffles.key.set_counter(lane, domain, position + start[lane]);
      shuffles.set_size(lane, steps.value);
    }
    shuffles.key.generate(seed, lanes);
    shuffles.apply(step, lanes);
    EACH_LANE out[first + lane] = (i64)(start[lane] + order[start[lane] + step[lane] * items + slot[lane]]);
  }
};
