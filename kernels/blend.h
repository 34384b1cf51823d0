// From a slot of a step to an item: first its source, then that source's lap, cluster and member.
#pragma once
#include "blocks.h"
#include "interleave.h"
#include "search.h"

// A sample's address: with this bit its place among the stored ids, and without it the sample's own id.
constexpr u64 STORED = 1ull << 62;

// Replaces each sample's address by its id.
template <int L> INLINE void look_up(const Ids& ids, u64 (&x)[L], int lanes) {
  if (L > 1) EACH_LANE if (x[lane] & STORED) prefetch((const u32*)ids.data + ((x[lane] - STORED) << ids.wide));
  EACH_LANE if (x[lane] & STORED) x[lane] = ids.at(x[lane] - STORED);
}

// What the sources give, as rows of one table. It begins with a row for each source.
//
// A source's phases begin where its pool changes. In a phase it first gives the REST of its lap, from an
// interleave of runs, and then whole laps of the run LATER. A run is a range of items that is shuffled as one.
struct LapTable {
  enum Source { FIRST_PHASE, LAST_PHASE, DOMAIN, STYLE, SOURCE_WORDS };
  enum Style { SHUFFLED, IN_ORDER };  // any other is where its Blocks lie in the table
  enum Phase { START, REST, ROOT, SKIP, LATER, LATER_INVERSE, PHASE_WORDS };
  enum Run { ADDRESS, SIZE, SHUFFLE, BASE };

  const u64* table;
  u64 seed;
  u64 window_domain;

  INLINE const u64* source(u64 leaf) const { return table + SOURCE_WORDS * (leaf & ~TOP_BIT); }

  // Replaces each source's item number x by the item's address. `key` is that of its run's shuffle,
  // whose number goes to `numbers` if that is given.
  template <int L>
  INLINE void pick(const u64 (&of)[L], u64 (&x)[L], u64 (&base)[L], u64 (&key)[L], u64* numbers, int lanes) const {
    u64 at[L], left[L], laps[L], styles = 0;
    EACH_LANE {
      const u64* row = source(of[lane]);
      at[lane] = 0;
      left[lane] = row[LAST_PHASE];
      base[lane] = row[FIRST_PHASE];
      styles |= row[STYLE];
    }
    // After a source's last phase comes a word that is above every item number.
    bisect(at, left, lanes, [&](u64 i, int lane) {
      return table[base[lane] + PHASE_WORDS * (i + 1) + START] <= x[lane];
    });
    EACH_LANE {
      const u64* phase = table + base[lane] + PHASE_WORDS * at[lane];
      x[lane] -= phase[START];
      if (x[lane] < phase[REST]) {
        x[lane] += phase[SKIP];
        at[lane] = phase[ROOT];
        laps[lane] = 0;
      } else {
        x[lane] -= phase[REST];
        at[lane] = phase[LATER];
        laps[lane] = Divisor{table[(at[lane] & ~TOP_BIT) + SIZE], phase[LATER_INVERSE]}.divide(x[lane]);
      }
    }
    Interleave::descend(table, at, x, lanes);

    Permutations<L> shuffles;
    EACH_LANE {
      const u64 *row = source(of[lane]), *run = table + (at[lane] &= ~TOP_BIT);
      shuffles.key.set_counter(lane, row[DOMAIN], run[SHUFFLE] + laps[lane]);
      shuffles.set_size(lane, row[STYLE] == SHUFFLED ? run[SIZE] : 1);
      left[lane] = row[STYLE] == SHUFFLED ? 0 : x[lane];
      x[lane] -= left[lane];
    }
    if (numbers) EACH_LANE numbers[lane] = table[at[lane] + SHUFFLE] + laps[lane];
    shuffles.key.generate(seed, lanes);
    shuffles.apply(x, lanes);
    EACH_LANE key[lane] = shuffles.key.low(lane);
    if (styles) EACH_LANE {
      const u64 style = source(of[lane])[STYLE];
      if (style == IN_ORDER) x[lane] = left[lane];
      if (style <= IN_ORDER) continue;
      const Blocks blocks{{table[style], table[style + 1]}, {table[style + 2], table[style + 3]}};
      x[lane] = blocks.pick(left[lane], table[at[lane] + SIZE], key[lane], shuffles.key.high(lane), seed, window_domain);
    }
    EACH_LANE {
      x[lane] += table[at[lane] + ADDRESS];
      base[lane] = table[at[lane] + BASE];
    }
  }
};

// Steps of one size. A step has `repeats` slots for each of its items.
struct Steps {
  Divisor repeats;
  Divisor items;
  u64 position;  // the items of the whole run before the first step, which key the turns
  u64 domain;

  // turn = the turn of the step that begins `before` items after the first. Neighbours mostly share one.
  template <int L> INLINE void turns(u64 seed, const u64 (&before)[L], u64 (&turn)[L], int lanes) const {
    RandomWords<L> words;
    int steps = 0;
    EACH_LANE {
      const bool another = L == 1 || lane == 0 || before[lane] != before[lane - 1];
      if (another) words.set_counter(steps++, domain, position + before[lane]);
      turn[lane] = (u64)(steps - 1);
    }
    words.generate(seed, L == 1 ? 1 : steps);
    EACH_LANE turn[lane] = multiply_high(words.low(L == 1 ? 0 : (int)turn[lane]), items.value);
  }
};

// The interleave of the sources, of which `done` items went before the first step.
struct Sources {
  const u64* nodes;
  u64 root;
  u64 done;
  u64 any_in_order;

  // Returns how many items the source of item p has given before item q.
  INLINE u64 before(u64 p, u64 q) const { return Interleave::given_before(nodes, root, p, q); }
};

// out[i] = the index in the rank's i-th slot. With `keys`, items are rows of samples: out[i] is then the
// row's address, and keys[i] keys the choice of its samples. `shuffles`, if given, gets that key's number.
//
// Slots count from the start of a step. Each step takes the next items of the sources' interleave, turned
// round by a random amount, so that no slot favours a source.
struct DrawBlend {
  i64* out;
  u64* keys;
  u64* shuffles;
  RankSlice rank_slice;
  Steps steps;
  Sources sources;
  LapTable laps;
  Ids ids;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 x[L], before[L], turn[L], p[L], source[L];
    rank_slice.locate(first, lanes, x);
    if (steps.repeats.value > 1) EACH_LANE x[lane] = steps.repeats.divide(x[lane]);
    const u64 items = steps.items.value;
    EACH_LANE before[lane] = steps.items.divide(x[lane]) * items;
    steps.turns(laps.seed, before, turn, lanes);
    EACH_LANE {
      x[lane] += turn[lane];
      p[lane] = x[lane] = sources.done + before[lane] + smaller(x[lane], x[lane] - items);
      source[lane] = sources.root;
    }
    Interleave::descend(sources.nodes, source, x, lanes);
    // The turn would break the order of a source's items within a step, so give them to its slots in order.
    if (sources.any_in_order) EACH_LANE {
      if (laps.source(source[lane])[LapTable::STYLE] != LapTable::IN_ORDER) continue;
      const u64 start = sources.done + before[lane], cut = start + turn[lane];
      x[lane] += sources.before(p[lane], p[lane] < cut ? start + items : start) - sources.before(p[lane], cut);
    }

    u64 (&base)[L] = before, (&key)[L] = turn;
    laps.pick(source, x, base, key, shuffles ? shuffles + first : nullptr, lanes);
    if (keys) {
      EACH_LANE out[first + lane] = (i64)x[lane], keys[first + lane] = key[lane];
      return;
    }
    look_up(ids, x, lanes);
    EACH_LANE out[first + lane] = (i64)(base[lane] + x[lane]);
  }
};
