// From rows of a plan to their samples. A row is a packed or padded batch, or a group.
#pragma once
#include "blend.h"

// The plans of some sources, in one table, and their ids, sorted by cluster and then by length or label.
//
// A pattern stands for some rows that are alike. Each of its entries takes the same number of members, for
// each row, from one group: a range of the ids, which every lap shuffles anew. The table begins with the
// number of each pattern's last row, and then has a row of words for each pattern.
struct Plans {
  enum Pattern { FIRST_ROW, SAMPLES, ENTRIES, LAST_ENTRY, IDS, BASE, CELLS, LAST_CELL, PATTERN_WORDS };
  enum Entry { BEGIN, END, GROUP, GROUP_SIZE, FIRST_MEMBER, ENTRY_WORDS };
  // A plan of several clusters at once counts ids as if sorted by length first. Cells lead to their places.
  enum Cell { CELL_END, SHIFT, CELL_WORDS };

  const u64* table;
  u64 patterns;
  Ids ids;
};

// Which of the two an address is in.
struct BothPlans {
  Plans usual;
  Plans carried;

  INLINE const u64* table(u64 address) const { return address & IN_CARRIED ? carried.table : usual.table; }
  INLINE u64 patterns(u64 address) const { return address & IN_CARRIED ? carried.patterns : usual.patterns; }
};

// For each row's address: where its pattern lies in the table, and how many samples it has.
struct SizeRows {
  i64* sizes;
  u64* patterns;
  const u64* rows;
  BothPlans plans;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 at[L], left[L];
    EACH_LANE at[lane] = 0, left[lane] = plans.patterns(rows[first + lane]) - 1;
    bisect(at, left, lanes, [&](u64 i, int lane) {
      return plans.table(rows[first + lane])[i] < (rows[first + lane] & PLACE);
    });
    EACH_LANE {
      const u64 row = rows[first + lane], pattern = plans.patterns(row) + Plans::PATTERN_WORDS * at[lane];
      patterns[first + lane] = pattern;
      sizes[first + lane] = (i64)plans.table(row)[pattern + Plans::SAMPLES];
    }
  }
};

// out = the indices of `count` rows, one after another. `ends` are the running sums of their sizes.
struct FillRows {
  i64* out;
  const u64* ends;
  const u64* patterns;
  const u64* rows;
  const u64* keys;
  u64 count;
  BothPlans plans;
  u64 seed;
  u64 domain;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 row[L], at[L], left[L], x[L], group[L];
    const u64 *table[L], *pattern[L];
    u64 head[1] = {0}, others[1] = {count - 1};
    bisect(head, others, 1, [&](u64 i, int) { return ends[i] <= first; });
    EACH_LANE {
      if (lane) head[0] += ends[head[0]] <= first + lane;  // no row is empty
      row[lane] = head[0];
      table[lane] = plans.table(rows[row[lane]]);
      pattern[lane] = table[lane] + patterns[row[lane]];
      x[lane] = first + lane - (ends[row[lane]] - pattern[lane][Plans::SAMPLES]);
      at[lane] = 0, left[lane] = pattern[lane][Plans::LAST_ENTRY];
    }
    const auto entry = [&](u64 i, int lane) {
      return table[lane] + pattern[lane][Plans::ENTRIES] + Plans::ENTRY_WORDS * i;
    };
    bisect(at, left, lanes, [&](u64 i, int lane) { return entry(i, lane)[Plans::END] <= x[lane]; });

    Permutations<L> shuffles;
    EACH_LANE {
      const u64* e = entry(at[lane], lane);
      const u64 copy = (rows[row[lane]] & PLACE) - pattern[lane][Plans::FIRST_ROW], size = e[Plans::GROUP_SIZE];
      x[lane] += e[Plans::FIRST_MEMBER] + copy * (e[Plans::END] - e[Plans::BEGIN]) - e[Plans::BEGIN];
      // Only a group's filler passes its end, and by less than one row.
      if (x[lane] >= size) x[lane] -= size;
      if (x[lane] >= size) x[lane] = (u32)x[lane] % (u32)size;
      group[lane] = e[Plans::GROUP];
      shuffles.key.set_counter(lane, domain, keys[row[lane]] + group[lane]);
      shuffles.set_size(lane, size);
    }
    shuffles.key.generate(seed, lanes);
    shuffles.apply(x, lanes);

    EACH_LANE x[lane] += group[lane], at[lane] = 0, left[lane] = pattern[lane][Plans::LAST_CELL];
    const auto cell = [&](u64 i, int lane) { return table[lane] + pattern[lane][Plans::CELLS] + Plans::CELL_WORDS * i; };
    bisect(at, left, lanes, [&](u64 i, int lane) { return cell(i, lane)[Plans::CELL_END] <= x[lane]; });
    EACH_LANE x[lane] += cell(at[lane], lane)[Plans::SHIFT] + pattern[lane][Plans::IDS];
    look_up(plans.usual.ids, plans.carried.ids, x, lanes);
    EACH_LANE out[first + lane] = (i64)(pattern[lane][Plans::BASE] + x[lane]);
  }
};
