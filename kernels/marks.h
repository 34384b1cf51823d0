// Flags and small numbers by sample: which samples a source keeps, and which of them a lap has seen.
#pragma once
#include "values.h"

// Sets, or with `only_raise` raises, the flag of each of the ids from place `start` on, less `base`.
struct SetFlags {
  u16* flags;
  Ids ids;
  u64 start;
  u64 base;
  u64 value;
  u64 only_raise;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 id[L];
    EACH_LANE id[lane] = ids.at(start + first + lane) - base;
    visit(flags, id, lanes, [&](int, u16& flag) { flag = only_raise ? larger(flag, (u16)value) : (u16)value; });
  }
};

// Bit j of byte i becomes whether flag 8i + j, of n, is set.
struct PackMarks {
  u8* marks;
  const u16* flags;
  u64 n;

  template <int L> INLINE void run(u64 first, int lanes) const {
    EACH_LANE {
      const u64 from = 8 * (first + lane);
      u32 bits = 0;
      for (u32 j = 0; j < 8; ++j) bits |= (u32)(from + j < n && flags[from + j]) << j;
      marks[first + lane] = (u8)bits;
    }
  }
};

// Sets the flag of each sample that has a mark to 1.
struct UnpackMarks {
  u16* flags;
  const u8* marks;

  template <int L> INLINE void run(u64 first, int lanes) const {
    EACH_LANE flags[first + lane] |= marks[(first + lane) >> 3] >> ((first + lane) & 7) & 1;
  }
};
