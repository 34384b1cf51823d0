// From a batch of different labels to its samples.
//
// A lap's groups are cells, laid label by label down the columns of a table with a row for each batch. No
// label has more cells than a column, so none meets itself in a row, but it would always meet the same few.
// So the batches form runs of at most RUN. A run takes as many cells from each column as it has batches, lays
// them out again with the labels in a random order, and turns each of its own columns by a random amount.
#pragma once
#include "plans.h"

constexpr u64 RUN = 8;

// The columns of such a plan. A segment is labels of one class that have equally many cells.
struct Labels {
  enum Column {
    NUMBERS = Columns::OWN,
    FIRST_CELLS, CELLS_EACH, FIRST_IN_CLASS, CLASS_STARTS, CLASS_SIZES, STRIDES,  // by segment
    STARTS, SIZES  // by label, class after class; empty if each sample is a label
  };
  enum Number { BATCHES, RUNS, UNTURNED };  // The cells of labels too large to move come first.
  enum Use { TURN, ORDER, COLUMN, CLASS };  // added to the domain
};

// Some batches, and what both kernels must know of the run of each.
struct Meetings {
  const u64* rows;
  const u64* keys;
  Plans plans;
  Divisor groups;
  u64 seed;
  u64 domain;

  template <int L> struct Runs {
    Columns plan[L];
    u64 plan_number[L], key[L], number[L], size[L], batch[L];  // `batch` counts within the run
  };

  template <int L> INLINE void find(const u64 (&item)[L], Runs<L>& runs, int lanes) const {
    EACH_LANE runs.batch[lane] = rows[item[lane]], runs.key[lane] = keys[item[lane]];
    plans.find(runs.batch, runs.plan_number, lanes);
    EACH_LANE {
      const Columns plan = runs.plan[lane] = plans.columns(runs.plan_number[lane]);
      const u64 count = plan.at(Labels::NUMBERS, Labels::RUNS);
      runs.number[lane] = runs.batch[lane] % count;
      runs.batch[lane] /= count;
      runs.size[lane] = (plan.at(Labels::NUMBERS, Labels::BATCHES) - 1 - runs.number[lane]) / count + 1;
    }
  }

  // Replaces each run's cell x by its label's place in `segment`. It is that label's cell `within`.
  template <int L>
  INLINE void locate(const Runs<L>& runs, u64 (&x)[L], u64 (&segment)[L], u64 (&within)[L], int lanes) const {
    RandomWords<L> words;
    u64 (&width)[L] = within;
    EACH_LANE {
      const Columns plan = runs.plan[lane];
      const u64 batches = plan.at(Labels::NUMBERS, Labels::BATCHES), count = plan.at(Labels::NUMBERS, Labels::RUNS);
      const u32 column = (u32)x[lane] / (u32)runs.size[lane];
      const u64 down = (x[lane] - column * runs.size[lane]) * count;
      x[lane] = column * batches + down;  // where a stretch of the column begins that has a cell for each run
      width[lane] = smaller(count, batches - down);
      words.set_counter(lane, domain + Labels::TURN, runs.key[lane] + x[lane]);
    }
    words.generate(seed, lanes);
    EACH_LANE {
      const bool turns = x[lane] >= runs.plan[lane].at(Labels::NUMBERS, Labels::UNTURNED);
      const u64 place = runs.number[lane] + (turns ? multiply_high(words.low(lane), width[lane]) : 0);
      x[lane] += smaller(place, place - width[lane]);
    }
    find_range(runs.plan, Labels::FIRST_CELLS, x, segment, lanes);
    EACH_LANE {
      const u64 each = runs.plan[lane].at(Labels::CELLS_EACH, segment[lane]);
      x[lane] -= runs.plan[lane].at(Labels::FIRST_CELLS, segment[lane]);
      within[lane] = x[lane] % each;
      x[lane] /= each;
    }
  }
};

// For each batch, RUN * groups keys that put the cells of its run in their new order. Those to spare sort last.
struct KeyLabels {
  i64* out;
  Meetings meetings;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 item[L], x[L], segment[L], within[L];
    bool spare[L];
    Meetings::Runs<L> runs;
    EACH_LANE {
      x[lane] = (first + lane) / RUN;
      item[lane] = meetings.groups.divide(x[lane]);
      x[lane] = x[lane] * RUN + (first + lane) % RUN;
    }
    meetings.find(item, runs, lanes);
    EACH_LANE {
      spare[lane] = x[lane] >= runs.size[lane] * meetings.groups.value;
      if (spare[lane]) x[lane] = 0;
    }
    meetings.locate(runs, x, segment, within, lanes);
    RandomWords<L> words;
    EACH_LANE {
      const Columns plan = runs.plan[lane];
      const u64 cell = plan.at(Labels::FIRST_CELLS, segment[lane]) + x[lane] * plan.at(Labels::CELLS_EACH, segment[lane]);
      const u64 label = cell * plan.at(Labels::NUMBERS, Labels::RUNS) + runs.number[lane];
      words.set_counter(lane, meetings.domain + Labels::ORDER, runs.key[lane] + label);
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

  // Returns the cell that a batch takes from one column of its run. Labels that cross into another stay put.
  INLINE u64 cell(u64 item, u64 column, u64 height, u64 batch, u64 random) const {
    const u64 start = item * RUN * meetings.groups.value, top = column * height;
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
    Meetings::Runs<L> runs;
    Permutations<L> shuffles;
    EACH_LANE {
      member[lane] = first + lane;
      x[lane] = size.divide(member[lane]);
      item[lane] = meetings.groups.divide(x[lane]);
    }
    meetings.find(item, runs, lanes);
    EACH_LANE {
      const u64 column = runs.number[lane] * meetings.groups.value + x[lane];
      shuffles.key.set_counter(lane, meetings.domain + Labels::COLUMN, runs.key[lane] + column);
    }
    shuffles.key.generate(meetings.seed, lanes);
    EACH_LANE x[lane] = cell(item[lane], x[lane], runs.size[lane], runs.batch[lane], shuffles.key.low(lane));
    meetings.locate(runs, x, segment, within, lanes);

    EACH_LANE {
      const Columns plan = runs.plan[lane];
      const u64 start = plan.at(Labels::CLASS_STARTS, segment[lane]);
      x[lane] += plan.at(Labels::FIRST_IN_CLASS, segment[lane]);
      shuffles.key.set_counter(lane, meetings.domain + Labels::CLASS, runs.key[lane] + start);
      shuffles.set_size(lane, plan.at(Labels::CLASS_SIZES, segment[lane]));
    }
    shuffles.key.generate(meetings.seed, lanes);
    shuffles.apply(x, lanes);

    // A label walks through its samples round after round, wherever laps end.
    u64 (&start)[L] = segment;
    EACH_LANE {
      const Columns plan = runs.plan[lane];
      const u64 label = plan.at(Labels::CLASS_STARTS, segment[lane]) + x[lane];
      const u64 group = laps[item[lane]] * plan.at(Labels::STRIDES, segment[lane]) + within[lane];
      const u64 samples = plan.count(Labels::SIZES) ? plan.at(Labels::SIZES, label) : 1;
      start[lane] = plan.count(Labels::SIZES) ? plan.at(Labels::STARTS, label) : label;
      const u64 a_round = (samples - 1) / size.value + 1, name = meetings.plans.about(runs.plan_number[lane])[Plans::NAME];
      x[lane] = (group % a_round * size.value + member[lane]) % samples;
      shuffles.key.set_counter(lane, walk_domain | name, (start[lane] << 32) + group / a_round);
      shuffles.set_size(lane, samples);
    }
    shuffles.key.generate(meetings.seed, lanes);
    shuffles.apply(x, lanes);
    EACH_LANE x[lane] += start[lane];
    meetings.plans.write_indices(out + first, runs.plan_number, x, lanes);
  }
};
