// A keyed permutation of 0 .. size - 1 that needs no memory.
//
// A number is split into a row and a column of a grid that just covers `size`. A Feistel network
// adds a keyed hash of the column to the row, then one of the row to the column, several times. The
// few results outside the range are enciphered again until they fall inside (cycle walking).
//
// The column count is a power of two, so nothing divides. The row count is even, because a grid
// with an odd side yields only even permutations. Small grids need more rounds to mix.
#pragma once
#include "philox.h"
#include "positions.h"

// K permutations: one for all lanes (K = 1) or one a lane.
template <int K> struct Permutations {
  RandomWords<K> key;
  u64 size[K];
  u32 rows[K], column_bits[K], rounds[K];

  INLINE void set_size(int k, u64 n) {
    const u32 bits = larger(1, bit_length(n - 1) / 2);
    size[k] = n;
    column_bits[k] = bits;
    rows[k] = ((u32)((n - 1) >> bits) | 1) + 1;
    // max(4, ceil(32 / max(1, bits - 1))), from a table of bytes for bits = 1 .. 8. One id needs none.
    rounds[k] = n == 1 ? 0 : bits > 8 ? 4 : (u32)(0x050607080B102020ull >> (8 * (bits - 1))) & 0xFF;
  }

  static INLINE u32 hash(u32 x, u32 before, u32 between) {
    x = (x + before) * 0x7FEB352Du;
    return (x ^ (x >> 16) ^ between) * 0x846CA68Bu;
  }

  INLINE void mix(int k, u32 round, u32& row, u32& column) const {
    const u32 before = key.w0[k] + 2 * round * key.w2[k];
    const u32 between = key.w1[k] + 2 * round * key.w3[k];
    row += (u32)(((u64)hash(column, before, between) * rows[k]) >> 32);
    row = smaller(row, row - rows[k]);
    column += hash(row, before + key.w2[k], between + key.w3[k]) >> (32 - column_bits[k]);
    column &= ~0u >> (32 - column_bits[k]);
  }

  // Replaces each x, which must be below its permutation's size, by its image.
  template <int L> INLINE void apply(u64 (&x)[L], int lanes) const {
    constexpr int EACH = K > 1;
    u32 row[L], column[L], most = rounds[0];
    EACH_LANE {
      const u32 bits = column_bits[EACH * lane];
      row[lane] = (u32)(x[lane] >> bits);
      column[lane] = (u32)x[lane] & (~0u >> (32 - bits));
      if (EACH) most = larger(most, rounds[EACH * lane]);
    }
    for (u32 round = 0; round < most; ++round) {
      EACH_LANE {
        u32 r = row[lane], c = column[lane];
        mix(EACH * lane, round, r, c);
        const u32 idle = EACH && round >= rounds[EACH * lane] ? ~0u : 0;
        row[lane] = r ^ ((r ^ row[lane]) & idle);
        column[lane] = c ^ ((c ^ column[lane]) & idle);
      }
    }
    u64 outside = 0;
    EACH_LANE {
      x[lane] = (u64)row[lane] << column_bits[EACH * lane] | column[lane];
      outside |= size[EACH * lane] - 1 - x[lane];
    }
    if (!(outside >> 63)) return;
    EACH_LANE {
      const int k = EACH * lane;
      while (x[lane] >= size[k]) {
        for (u32 round = 0; round < rounds[k]; ++round) mix(k, round, row[lane], column[lane]);
        x[lane] = (u64)row[lane] << column_bits[k] | column[lane];
      }
    }
  }
};

// One permutation, whose key the host has drawn.
struct Permutation {
  u64 size;
  u64 key_low;
  u64 key_high;

  template <int L> INLINE void apply(u64 (&x)[L], int lanes) const {
    Permutations<1> one;
    one.key.set_counter(0, key_high, key_low);
    one.set_size(0, size);
    one.apply(x, lanes);
  }
};

// out[i] = the image of the rank's i-th position.
struct Permute {
  i64* out;
  RankSlice rank_slice;
  Permutation permutation;

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64 x[L];
    rank_slice.locate(first, lanes, x);
    permutation.apply(x, lanes);
    EACH_LANE out[first + lane] = (i64)x[lane];
  }
};
