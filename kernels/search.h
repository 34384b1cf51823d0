// Binary search in a short sorted table, for all lanes in step and with no branch on the data.
#pragma once
#include "base.h"

// below[lane] = how many of the `count` (at least 1) entries satisfy precedes(entry, lane).
template <int L, class Test>
INLINE void count_preceding(u64 count, int lanes, u32 (&below)[L], const Test& precedes) {
  EACH_LANE below[lane] = 0;
  for (u32 left = (u32)count; left > 1; left -= left / 2) {
    const u32 half = left / 2;
    EACH_LANE below[lane] += half & (0u - precedes(below[lane] + half - 1, lane));
  }
  EACH_LANE below[lane] += precedes(below[lane], lane);
}
