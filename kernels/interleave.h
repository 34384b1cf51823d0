// Several sequences merged into one, each in order and evenly spread, with no state.
#pragma once
#include "values.h"

// A binary tree whose leaves are the sequences. A node is six words of a table, and is named by the place of
// the first. A leaf is named by TOP_BIT and a number of the caller's.
//
// Of a node's first p items, floor((p * fraction + offset) / 2^64) come from its left child. Each child has
// a skip: how many of its items went before the node's first.
struct Interleave {
  enum Word { FRACTION, OFFSET, LEFT, RIGHT, LEFT_SKIP, RIGHT_SKIP };

  // Returns how many of the first p items come from the left, and whether the next one does.
  static INLINE u64 from_left(const u64* node, u64 p, bool& next_too) {
    const u64 low = p * node[FRACTION] + node[OFFSET];
    next_too = low + node[FRACTION] < low;
    return multiply_high(p, node[FRACTION]) + (low < node[OFFSET]);
  }

  // Returns where item p of a node stands in one of its children, or would stand if it came from there.
  static INLINE u64 within(const u64* node, u64 p, u64 lefts, bool left) {
    const u64 mask = 0 - (u64)left;
    return node[RIGHT_SKIP - left] + ((lefts & mask) | ((p - lefts) & ~mask));
  }

  // Replaces each node by the leaf that gives its item p, and p by that item's place in the leaf.
  template <int L> static INLINE void descend(const u64* table, u64 (&at)[L], u64 (&p)[L], int lanes) {
    for (u64 done = 0; !(done & TOP_BIT);) {
      done = TOP_BIT;
      EACH_LANE {
        if (at[lane] & TOP_BIT) continue;
        const u64* node = table + at[lane];
        bool left;
        const u64 lefts = from_left(node, p[lane], left);
        p[lane] = within(node, p[lane], lefts, left);
        done &= at[lane] = node[RIGHT - left];
      }
    }
  }

  // Returns how many items the leaf that gives item p has given before item q.
  static INLINE u64 given_before(const u64* table, u64 at, u64 p, u64 q) {
    while (!(at & TOP_BIT)) {
      const u64* node = table + at;
      bool left, unused;
      const u64 lefts = from_left(node, p, left);
      p = within(node, p, lefts, left);
      q = within(node, q, from_left(node, q, unused), left);
      at = node[RIGHT - left];
    }
    return q;
  }
};
