// Laps in which each sample comes as often as its rate says.
//
// A rate is the bit pattern of a float32, and a credit is a fraction of 32 bits. Both arrays are padded
// with zeros to whole stripes of 16 samples. A lap stores no ids, only where each stripe's entries end,
// so its memory does not grow with the rates.
#pragma once
#include "permute.h"
#include "search.h"
#include "values.h"

constexpr int STRIPE = 16;
constexpr i64 LARGEST_RATE_KEY = (1023ll + 20) << 52;  // 2^20

// A rate times 2^32, rounded down.
INLINE u64 fixed_point(u32 rate) { return (u64)(rate << 8 | 1u << 31) << 21 >> smaller(147 - (rate >> 23), 63u); }

// The samples as a lap finds them.
struct Accounts {
  const u32* rates;
  const u32* credits;

  // How often a sample comes in the next laps.
  INLINE u64 count(u64 id, u64 laps) const { return (credits[id] + laps * fixed_point(rates[id])) >> 32; }
};

// A checked update: an id that is out of range and the key of a rate that is, or zeros if there are none.
// Then come `size` ids, with TOP_BIT for an entry to skip, and their rates.
struct Record {
  enum Fault { BAD_ID, BAD_RATE, FAULTS };

  u64* words;
  u64 size;

  INLINE u64& id(u64 i) const { return words[FAULTS + i]; }
  INLINE u64& rate(u64 i) const { return words[FAULTS + size + i]; }
};

// Fills a record whose faults are zero. An id of -2^63 is padding, and a rate of NaN is skipped.
struct RecordUpdate {
  Record record;
  const u64* ids;
  Values rates;
  u64 n;

  // The nearest float32, in integers, or 0 below 2^-125, where a GPU and the host would round differently.
  static INLINE u64 narrow(i64 key) {
    const i64 bits = ((key + 0x0FFFFFFF + (key >> 29 & 1)) >> 29) - ((1023ll - 127) << 23);
    return bits < 1 << 24 ? 0 : (u64)bits;
  }

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    rates.load(first, lanes, key);
    EACH_LANE {
      const u64 id = ids[first + lane];
      const bool given = id != TOP_BIT && key[lane] <= INFINITE_KEY && key[lane] >= -INFINITE_KEY;
      const bool in_range = (u64)key[lane] <= (u64)LARGEST_RATE_KEY;
      if (id >= n && id != TOP_BIT) raise_to(record.words + Record::BAD_ID, id);
      if (given && !in_range) raise_to(record.words + Record::BAD_RATE, (u64)key[lane]);
      record.id(first + lane) = given ? id : TOP_BIT;
      record.rate(first + lane) = narrow(in_range ? key[lane] : 0);
    }
  }
};

// The largest of a step's rates for a sample must win. So its records first `clear` the samples that they
// name, and then raise them. A record with a fault changes no rate, and passes the fault on.
struct ApplyUpdate {
  u32* rates;
  u64* faults;
  Record record;
  u64 clear;

  template <int L> INLINE void run(u64 first, int lanes) const {
    if (record.words[Record::BAD_ID] | record.words[Record::BAD_RATE]) {
      if (first == 0) for (int i = 0; i < Record::FAULTS; ++i) raise_to(faults + i, record.words[i]);
      return;
    }
    EACH_LANE prefetch(rates + (record.id(first + lane) & ~TOP_BIT));
    EACH_LANE {
      const u64 id = record.id(first + lane);
      if (id == TOP_BIT) continue;
      if (clear) rates[id] = 0;
      else raise_to(rates + id, (u32)record.rate(first + lane));
    }
  }
};

// out[i] = the credit of sample i after `laps` laps, where -1 undoes one. Without credits, its first credit.
struct MoveCredits {
  u32* out;
  Accounts accounts;
  u64 laps;
  u64 seed;
  u64 domain;

  template <int L> INLINE void run(u64 first, int lanes) const {
    if (accounts.credits) {
      EACH_LANE {
        out[first + lane] = accounts.credits[first + lane] + (u32)laps * (u32)fixed_point(accounts.rates[first + lane]);
      }
      return;
    }
    RandomWords<L> words;
    EACH_LANE words.set_counter(lane, domain, first + lane);
    words.generate(seed, lanes);
    EACH_LANE out[first + lane] = words.w0[lane];
  }
};

// For each stripe: how many entries it has in the next `laps` laps, and how many of its samples have any.
// `out` has these two rows.
struct CountStripes {
  u64* out;
  Accounts accounts;
  u64 stripes;
  u64 laps;

  template <int L> INLINE void run(u64 first, int lanes) const {
    EACH_LANE {
      u64 entries = 0, samples = 0;
      AS_VECTORS for (int i = 0; i < STRIPE; ++i) {
        const u64 count = accounts.count(STRIPE * (first + lane) + i, laps);
        entries += count;
        samples += (0 - count) >> 63;
      }
      out[first + lane] = entries;
      out[stripes + first + lane] = samples;
    }
  }
};

// out[i] = the sample at the rank's i-th position of a lap, each of whose entries takes `repeats` positions.
struct DrawLap {
  i64* out;
  RankSlice rank_slice;
  Divisor repeats;
  Permutation permutation;
  Accounts accounts;
  const u64* ends;  // the running sums of the stripes' entries
  u64 stripes;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 entry[L], stripe[L], left[L];
    rank_slice.locate(first, lanes, entry);
    EACH_LANE {
      u64 position = entry[lane];
      entry[lane] = repeats.divide(position);
      stripe[lane] = 0;
      left[lane] = stripes - 1;
    }
    permutation.apply(entry, lanes);
    bisect(stripe, left, lanes, [&](u64 i, int lane) { return ends[i] <= entry[lane]; });
    EACH_LANE {
      const u64 later = STRIPE * stripe[smaller(lane + 12, lanes - 1)];
      prefetch(accounts.rates + later), prefetch(accounts.rates + later + STRIPE - 1);
      prefetch(accounts.credits + later), prefetch(accounts.credits + later + STRIPE - 1);
      i64 count[STRIPE];
      AS_VECTORS for (int i = 0; i < STRIPE; ++i) count[i] = (i64)accounts.count(STRIPE * stripe[lane] + i, 1);
      // From the stripe's end, step back over each sample whose entries all come after this one.
      i64 after = (i64)(ends[stripe[lane]] - 1 - entry[lane]), id = (i64)(STRIPE * stripe[lane]);
      for (int i = STRIPE - 1; i > 0; --i) id += (after -= count[i]) < 0;
      out[first + lane] = id;
    }
  }
};
