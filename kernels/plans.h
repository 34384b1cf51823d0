// Where the plans of rows lie, and how their numbers are stored.
#pragma once
#include "blend.h"

// One plan: some columns of ints, each stored in as few bits as will do. It begins with a row of words for
// each column. The kind of items says what the columns mean, but for the first two: a plan may count its
// samples in another order than the ids have, and its samples from CELL_STARTS[c] on stand at CELL_PLACES[c].
struct Columns {
  enum Word { FIRST_BIT, BITS, MASK, LENGTH, COLUMN_WORDS };
  enum Column { CELL_STARTS, CELL_PLACES, OWN };

  const u64* words;

  INLINE u64 count(int column) const { return words[COLUMN_WORDS * column + LENGTH]; }

  INLINE u64 at(int column, u64 i) const {
    const u64* about = words + COLUMN_WORDS * column;
    const u64 bit = about[FIRST_BIT] + i * about[BITS];
    return words[bit >> 6] >> (bit & 63) & about[MASK];
  }
};

// at = the range that holds each x, among those whose bounds are a column. The last bound is above x.
template <int L>
INLINE void find_range(const Columns (&plan)[L], int column, const u64 (&x)[L], u64 (&at)[L], int lanes) {
  u64 left[L];
  EACH_LANE at[lane] = 0, left[lane] = plan[lane].count(column) - 2;
  bisect(at, left, lanes, [&](u64 i, int lane) { return plan[lane].at(column, i + 1) <= x[lane]; });
}

// All plans. Their rows are numbered through, and that number is a row's address.
struct Plans {
  enum Word { FIRST_ROW, END_ROW, TABLE, IDS, BASE, NAME, PLAN_WORDS };

  const u64* directory;  // a row of words for each plan
  u64 count;
  const u64* table;
  Ids ids;

  INLINE const u64* about(u64 plan) const { return directory + PLAN_WORDS * plan; }
  INLINE Columns columns(u64 plan) const { return {table + about(plan)[TABLE]}; }

  // Finds each row's plan, and replaces its address by its number there.
  template <int L> INLINE void find(u64 (&row)[L], u64 (&plan)[L], int lanes) const {
    u64 left[L];
    EACH_LANE plan[lane] = 0, left[lane] = count - 1;
    bisect(plan, left, lanes, [&](u64 i, int lane) { return about(i)[END_ROW] <= row[lane]; });
    EACH_LANE row[lane] -= about(plan[lane])[FIRST_ROW];
  }

  // Writes the index of each plan's sample number x.
  template <int L> INLINE void write_indices(i64* out, const u64 (&plan)[L], u64 (&x)[L], int lanes) const {
    Columns own[L];
    u64 cell[L];
    EACH_LANE own[lane] = columns(plan[lane]);
    find_range(own, Columns::CELL_STARTS, x, cell, lanes);
    EACH_LANE {
      x[lane] -= own[lane].at(Columns::CELL_STARTS, cell[lane]);
      x[lane] += own[lane].at(Columns::CELL_PLACES, cell[lane]) + about(plan[lane])[IDS];
    }
    look_up(ids, x, lanes);
    EACH_LANE out[lane] = (i64)(about(plan[lane])[BASE] + x[lane]);
  }
};
