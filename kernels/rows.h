// From rows of a plan to their samples. A row is a packed or padded batch, or a group.
#pragma once
#include "plans.h"

// The columns of such a plan. A pattern stands for some rows that are alike. Each of its entries takes the
// same number of samples, for each row, from one group: a range of the samples, which every lap shuffles anew.
struct Patterns {
  enum Column {
    FIRST_ROWS = Columns::OWN, FIRST_ENTRIES, COSTS,  // by pattern
    ENDS, GROUPS, FIRST_MEMBERS,                      // by entry; ENDS counts the row's samples
    BOUNDS                                            // by group
  };
};

// out[i] = the samples in row i, or with `by_cost` its cost. `found`, if given, gets its plan and pattern.
struct SizeRows {
  i64* out;
  u64* found;
  const u64* rows;
  Plans plans;
  u64 by_cost;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 row[L], number[L], pattern[L];
    Columns plan[L];
    EACH_LANE row[lane] = rows[first + lane];
    plans.find(row, number, lanes);
    EACH_LANE plan[lane] = plans.columns(number[lane]);
    find_range(plan, Patterns::FIRST_ROWS, row, pattern, lanes);
    EACH_LANE {
      const u64 last = plan[lane].at(Patterns::FIRST_ENTRIES, pattern[lane] + 1) - 1;
      out[first + lane] = (i64)plan[lane].at(by_cost ? Patterns::COSTS : Patterns::ENDS, by_cost ? pattern[lane] : last);
      if (found) found[2 * (first + lane)] = number[lane], found[2 * (first + lane) + 1] = pattern[lane];
    }
  }
};

// out = the indices of `count` rows, one after another. `ends` are the running sums of their sizes.
struct FillRows {
  i64* out;
  const u64* ends;
  const u64* found;
  const u64* keys;
  u64 count;
  Plans plans;
  u64 seed;
  u64 domain;
  const u64* rows;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 row[L], number[L], copy[L], start[L], at[L], left[L], x[L], group[L];
    Columns plan[L];
    u64 head[1] = {0}, others[1] = {count - 1};
    bisect(head, others, 1, [&](u64 i, int) { return ends[i] <= first; });
    EACH_LANE {
      if (lane && ends[head[0]] > first + lane) {  // the same row as before
        number[lane] = number[lane - 1], plan[lane] = plan[lane - 1], copy[lane] = copy[lane - 1];
        start[lane] = start[lane - 1], left[lane] = left[lane - 1], x[lane] = x[lane - 1] + 1;
      } else {
        const u64 r = head[0] += lane > 0, pattern = found[2 * r + 1];  // no row is empty
        number[lane] = found[2 * r], plan[lane] = plans.columns(number[lane]);
        copy[lane] = rows[r] - plans.about(number[lane])[Plans::FIRST_ROW] - plan[lane].at(Patterns::FIRST_ROWS, pattern);
        start[lane] = plan[lane].at(Patterns::FIRST_ENTRIES, pattern);
        left[lane] = plan[lane].at(Patterns::FIRST_ENTRIES, pattern + 1) - 1 - start[lane];
        x[lane] = first + lane - (r ? ends[r - 1] : 0);
      }
      row[lane] = head[0], at[lane] = start[lane];
    }
    bisect(at, left, lanes, [&](u64 i, int lane) { return plan[lane].at(Patterns::ENDS, i) <= x[lane]; });

    Permutations<L> shuffles;
    EACH_LANE {
      const Columns own = plan[lane];
      const u64 entry = at[lane], begin = entry > start[lane] ? own.at(Patterns::ENDS, entry - 1) : 0;
      const u64 g = own.at(Patterns::GROUPS, entry);
      group[lane] = own.at(Patterns::BOUNDS, g);
      const u64 size = own.at(Patterns::BOUNDS, g + 1) - group[lane];
      x[lane] += own.at(Patterns::FIRST_MEMBERS, entry) + copy[lane] * (own.at(Patterns::ENDS, entry) - begin) - begin;
      // Only a group's filler passes its end, and by less than one row.
      if (x[lane] >= size) x[lane] -= size;
      if (x[lane] >= size) x[lane] = (u32)x[lane] % (u32)size;
      // A group is keyed by its place among the source's members, as its first cell has it.
      const u64 place = group[lane] + (own.count(Columns::CELL_PLACES) == 1 ? own.at(Columns::CELL_PLACES, 0) : 0);
      shuffles.key.set_counter(lane, domain, keys[row[lane]] + place);
      shuffles.set_size(lane, size);
    }
    shuffles.key.generate(seed, lanes);
    shuffles.apply(x, lanes);
    EACH_LANE x[lane] += group[lane];
    plans.write_indices(out + first, number, x, lanes);
  }
};
