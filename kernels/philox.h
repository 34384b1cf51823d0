// Random bits as a pure function of a counter: Philox4x32-10 (Salmon, Moraes, Dror and Shaw,
// "Parallel random numbers: as easy as 1, 2, 3", 2011). Any position can be drawn on its own.
#pragma once
#include "base.h"

// 128 bits for each of K lanes.
template <int K> struct RandomWords {
  u32 w0[K], w1[K], w2[K], w3[K];

  // The counter is `position` below `domain`; a domain is a purpose in its top byte above a number.
  INLINE void set_counter(int lane, u64 domain, u64 position) {
    w0[lane] = (u32)position;
    w1[lane] = (u32)(position >> 32);
    w2[lane] = (u32)domain;
    w3[lane] = (u32)(domain >> 32);
  }

  // Replaces each counter by its random bits.
  INLINE void generate(u64 seed, int lanes) {
    constexpr u64 MULTIPLIER_0 = 0xD2511F53, MULTIPLIER_1 = 0xCD9E8D57;
    constexpr u32 KEY_STEP_0 = 0x9E3779B9, KEY_STEP_1 = 0xBB67AE85;
    u32 key0 = (u32)seed, key1 = (u32)(seed >> 32);
    for (int round = 0; round < 10; ++round, key0 += KEY_STEP_0, key1 += KEY_STEP_1) {
      EACH_LANE {
        const u32 a = w0[lane], b = w2[lane];
        w0[lane] = (u32)((MULTIPLIER_1 * b) >> 32) ^ w1[lane] ^ key0;
        w1[lane] = (u32)MULTIPLIER_1 * b;
        w2[lane] = (u32)((MULTIPLIER_0 * a) >> 32) ^ w3[lane] ^ key1;
        w3[lane] = (u32)MULTIPLIER_0 * a;
      }
    }
  }

  INLINE u64 low(int lane) const { return w0[lane] | (u64)w1[lane] << 32; }
  INLINE u64 high(int lane) const { return w2[lane] | (u64)w3[lane] << 32; }
};

// out[2i] and out[2i + 1] = the low and high random bits at position + i. For known-answer checks.
struct Philox {
  u64* out;
  u64 seed;
  u64 domain;
  u64 position;

  template <int L> INLINE void run(u64 first, int lanes) const {
    RandomWords<L> words;
    EACH_LANE words.set_counter(lane, domain, position + first + lane);
    words.generate(seed, lanes);
    EACH_LANE {
      out[2 * (first + lane)] = words.low(lane);
      out[2 * (first + lane) + 1] = words.high(lane);
    }
  }
};
