// From a batch of different labels to its samples.
//
// A lap's groups are cells, laid label by label down the columns of a table with a row for each batch. No
// label has more cells than a column, so none meets itself in a row, but it would always meet the same few.
// So the batches form sets of at most SET. A set takes as many cells from each column as it has batches, lays
// them out again with the labels in a random order, and turns each of its own columns by a random amount.
#pragma once
#include "plans.h"

constexpr u64 SET = 8;

// Returns x / by, and leaves x % by in x. Large numbers are rare here, and a GPU has no 64-bit divide.
INLINE u64 divide(u64& x, u64 by) {
  u64 quotient = 0;
  if (!((x | by) >> 32)) {
    quotient = (u32)x / (u32)by;
    x -= quotient * by;
  }
  for (int shift = bit_length(x) - bit_length(by); x >= by; --shift) {
    if (x >= by << shift) x -= by << shift, quotient |= 1ull << shift;
  }
  return quotient;
}

// The columns of such a plan. A segment is labels of one class that have equally many cells.
struct Labels {
  enum Column {
    NUMBERS = Columns::OWN,
    FIRST_CELLS, CELLS_EACH, FIRST_IN_CLASS, CLASS_STARTS, CLASS_SIZES, STRIDES,  // by segment
    STARTS, SIZES  // by label, class after class; empty if each sample is a label
  };
  enum Number { BATCHES, SETS, UNTURNED };  // The cells of labels too large to move come first.
  enum Use { TURN, ORDER, COLUMN, CLASS };  // added to the domain
};

// Some batches, and what both kernels must know of the set of each.
struct Meetings {
  const u64* rows;
  const u64* keys;
  Plans plans;
  Divisor groups;
  u64 seed;
  u64 domain;

  template <int L> struct Sets {
    Columns plan[L];
    u64 plan_number[L], key[L], number[L], size[L], batch[L];  // `batch` counts within the set
  };

  template <int L> INLINE void find(const u64 (&item)[L], Sets<L>& sets, int lanes) const {
    EACH_LANE sets.batch[lane] = rows[item[lane]], sets.key[lane] = keys[item[lane]];
    plans.find(sets.batch, sets.plan_number, lanes);
    EACH_LANE {
      const Columns plan = sets.plan[lane] = plans.columns(sets.plan_number[lane]);
      const u64 count = plan.at(Labels::NUMBERS, Labels::SETS);
      sets.number[lane] = sets.batch[lane];
      sets.batch[lane] = divide(sets.number[lane], count);
      u64 later = plan.at(Labels::NUMBERS, Labels::BATCHES) - 1 - sets.number[lane];
      sets.size[lane] = divide(later, count) + 1;
    }
  }

  // Replaces each set's cell x by its label's place in `segment`. It is that label's cell `within`.
  template <int L>
  INLINE void locate(const Sets<L>& sets, u64 (&x)[L], u64 (&segment)[L], u64 (&within)[L], int lanes) const {
    RandomWords<L> words;
    u64 (&width)[L] = within;
    EACH_LANE {
      const Columns plan = sets.plan[lane];
      const u64 batches = plan.at(Labels::NUMBERS, Labels::BATCHES), count = plan.at(Labels::NUMBERS, Labels::SETS);
      const u64 column = divide(x[lane], sets.size[lane]), down = x[lane] * count;
      x[lane] = column * batches + down;  // where a stretch of the column begins that has a cell for each set
      width[lane] = smaller(count, batches - down);
      words.set_counter(lane, domain + Labels::TURN, sets.key[lane] + x[lane]);
    }
    words.generate(seed, lanes);
    EACH_LANE {
      const bool turns = x[lane] >= sets.plan[lane].at(Labels::NUMBERS, Labels::UNTURNED);
      const u64 place = sets.number[lane] + (turns ? multiply_high(words.low(lane), width[lane]) : 0);
      x[lane] += smaller(place, place - width[lane]);
    }
    find_range(sets.plan, Labels::FIRST_CELLS, x, segment, lanes);
    EACH_LANE {
      within[lane] = x[lane] - sets.plan[lane].at(Labels::FIRST_CELLS, segment[lane]);
      x[lane] = divide(within[lane], sets.plan[lane].at(Labels::CELLS_EACH, segment[lane]));
    }
  }
};

// For each batch, SET * groups keys that put the cells of its set in their new order. Those to spare sort last.
struct KeyLabels {
  i64* out;
  Meetings meetings;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 item[L], x[L], segment[L], within[L];
    bool spare[L];
    Meetings::Sets<L> sets;
    EACH_LANE {
      x[lane] = (first + lane) / SET;
      item[lane] = meetings.groups.divide(x[lane]);
      x[lane] = x[lane] * SET + (first + lane) % SET;
    }
    meetings.find(item, sets, lanes);
    EACH_LANE {
      spare[lane] = x[lane] >= sets.size[lane] * meetings.groups.value;
      if (spare[lane]) x[lane] = 0;
    }
    meetings.locate(sets, x, segment, within, lanes);
    RandomWords<L> words;
    EACH_LANE {
      const Columns plan = sets.plan[lane];
      const u64 cell = plan.at(Labels::FIRST_CELLS, segment[lane]) + x[lane] * plan.at(Labels::CELLS_EACH, segment[lane]);
      const u64 label = cell * plan.at(Labels::NUMBERS, Labels::SETS) + sets.number[lane];
      words.set_counter(lane, meetings.domain + Labels::ORDER, sets.key[lane] + label);
    }
    words.generate(meetings.seed, lanes);
    EACH_LANE out[first + lane] = spare[lane] ? 1ll << 32 : (i64)words.w0[lane];
  }
};

// out = the indices of the batches, given the `keys` of `KeyLabels` and each batch's stable `order` of them.
struct FillDistinct {
  i64* out;
  Meetings meetings;
  const u64* keys;
  const u64* order;
  const u64* laps;
  Divisor size;
  u64 walk_domain;

  // Returns the cell that a batch takes from one column of its set. Labels that cross into another stay put.
  INLINE u64 cell(u64 item, u64 column, u64 height, u64 batch, u64 random) const {
    const u64 start = item * SET * meetings.groups.value, top = column * height;
    const auto key = [&](u64 place) { return keys[start + order[start + place]]; };
    u64 low = 0, high = height;
    if (column) while (low < high && key(top + low) == key(top - 1)) ++low;
    if (column + 1 < meetings.groups.value) while (low < high && key(top + high - 1) == key(top + height)) --high;
    if (low <= batch && batch < high) {
      batch += multiply_high(random, high - low);
      if (batch >= high) batch -= high - low;
    }
    return order[start + top + batch];
  }

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 item[L], member[L], x[L], segment[L], within[L];
    Meetings::Sets<L> sets;
    Permutations<L> shuffles;
    EACH_LANE {
      member[lane] = first + lane;
      x[lane] = size.divide(member[lane]);
      item[lane] = meetings.groups.divide(x[lane]);
    }
    meetings.find(item, sets, lanes);
    EACH_LANE {
      const u64 column = sets.number[lane] * meetings.groups.value + x[lane];
      shuffles.key.set_counter(lane, meetings.domain + Labels::COLUMN, sets.key[lane] + column);
    }
    shuffles.key.generate(meetings.seed, lanes);
    EACH_LANE x[lane] = cell(item[lane], x[lane], sets.size[lane], sets.batch[lane], shuffles.key.low(lane));
    meetings.locate(sets, x, segment, within, lanes);

    EACH_LANE {
      const Columns plan = sets.plan[lane];
      const u64 start = plan.at(Labels::CLASS_STARTS, segment[lane]);
      x[lane] += plan.at(Labels::FIRST_IN_CLASS, segment[lane]);
      shuffles.key.set_counter(lane, meetings.domain + Labels::CLASS, sets.key[lane] + start);
      shuffles.set_size(lane, plan.at(Labels::CLASS_SIZES, segment[lane]));
    }
    shuffles.key.generate(meetings.seed, lanes);
    shuffles.apply(x, lanes);

    // A label walks through its samples round after round, wherever laps end.
    u64 (&start)[L] = segment;
    EACH_LANE {
      const Columns plan = sets.plan[lane];
      const u64 label = plan.at(Labels::CLASS_STARTS, segment[lane]) + x[lane];
      u64 group = laps[item[lane]] * plan.at(Labels::STRIDES, segment[lane]) + within[lane];
      const u64 samples = plan.count(Labels::SIZES) ? plan.at(Labels::SIZES, label) : 1;
      start[lane] = plan.count(Labels::SIZES) ? plan.at(Labels::STARTS, label) : label;
      u64 last = samples - 1;
      const u64 round = divide(group, size.divide(last) + 1);
      x[lane] = group * size.value + member[lane];
      divide(x[lane], samples);
      const u64 name = meetings.plans.about(sets.plan_number[lane])[Plans::NAME];
      shuffles.key.set_counter(lane, walk_domain | name, (start[lane] << 32) + round);
      shuffles.set_size(lane, samples);
    }
    shuffles.key.generate(meetings.seed, lanes);
    shuffles.apply(x, lanes);
    EACH_LANE x[lane] += start[lane];
    meetings.plans.write_indices(out + first, sets.plan_number, x, lanes);
  }
};
