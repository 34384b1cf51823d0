// Reading a user's array, of any dtype, as int64 keys that sort as the values do.
//
// An int is its own key (less 2^63 for uint64). A float's key is the bit pattern of its magnitude
// as a double, negated for negative values. Floats are widened with integer operations, because
// CuPy compiles with -ftz=true, which would flush subnormal float32 values to zero.
#pragma once
#include "base.h"

constexpr u64 TOP_BIT = 1ull << 63;
constexpr i64 INFINITE_KEY = 0x7FFll << 52;

struct Values {
  enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT };

  const void* data;
  u64 width;  // bytes a value
  u64 kind;
  u64 real;  // read ints as the nearest doubles
  Ids ids;   // item i is the value of sample ids[i]

  template <int L> INLINE void load(u64 first, int lanes, i64 (&key)[L]) const {
    if (width == 8) read<u64>(first, lanes, key);
    else if (width == 4) read<u32>(first, lanes, key);
    else if (width == 2) read<u16>(first, lanes, key);
    else read<u8>(first, lanes, key);

    if (kind == BFLOAT) {
      EACH_LANE key[lane] = widen<8, 7>((u32)key[lane]);
    } else if (kind == FLOAT && width == 2) {
      EACH_LANE key[lane] = widen<5, 10>((u32)key[lane]);
    } else if (kind == FLOAT && width == 4) {
      EACH_LANE key[lane] = widen<8, 23>((u32)key[lane]);
    } else if (kind == SIGNED) {
      const u64 sign = 1ull << (8 * width - 1);
      EACH_LANE key[lane] = (i64)(((u64)key[lane] ^ sign) - sign);
      if (!real) return;
      EACH_LANE key[lane] = bits_of((double)key[lane]);
    } else if (kind == UNSIGNED) {
      if (real) {
        EACH_LANE key[lane] = bits_of((double)(u64)key[lane]);
      } else {
        EACH_LANE key[lane] ^= (i64)bias();
      }
      return;
    }
    EACH_LANE key[lane] = key[lane] < 0 ? (i64)(TOP_BIT - (u64)key[lane]) : key[lane];
  }

  INLINE u64 bias() const { return kind == UNSIGNED && width == 8 && !real ? TOP_BIT : 0; }

  template <class T, int L> INLINE void read(u64 first, int lanes, i64 (&raw)[L]) const {
    const T* source = (const T*)data;
    if (!ids.data) {
      EACH_LANE raw[lane] = (i64)source[first + lane];
      return;
    }
    u64 id[L];
    EACH_LANE id[lane] = first + lane;
    ids.look_up(id, lanes);
    visit(source, id, lanes, [&](int lane, T value) { raw[lane] = (i64)value; });
  }

  // The bits of the double that equals a narrower float.
  template <int EXPONENT, int FRACTION> static INLINE i64 widen(u32 bits) {
    constexpr i64 OFFSET = 1024 - (1 << (EXPONENT - 1));
    const i64 magnitude = bits & ((1u << (EXPONENT + FRACTION)) - 1);
    const i64 exponent = magnitude >> FRACTION;
    const i64 subnormal = bits_of((double)(int)magnitude * double_of((OFFSET + 1 - FRACTION) << 52));
    i64 wide = (magnitude << (52 - FRACTION)) + (OFFSET << 52);
    wide |= exponent == (1 << EXPONENT) - 1 ? INFINITE_KEY : 0;
    wide = exponent == 0 ? subnormal : wide;
    return wide | (i64)((u64)(bits >> (EXPONENT + FRACTION)) << 63);
  }
};

// For each worker's part of n values: the smallest key, the largest, and a sum of hashes of
// (item, key) that recognises the data. `out` has these three rows.
struct Summarize {
  i64* out;
  Values values;
  u64 n;
  u64 workers;
  u64 start;  // the first value that counts

  template <int L> INLINE void run(u64 first, int count) const {
    for (u64 worker = first; worker < first + count; ++worker) {
      i64 least = (i64)(TOP_BIT - 1), most = (i64)TOP_BIT;
      u64 digest = 0;
      EACH_TILE(worker, workers, n - start) {
        i64 key[L];
        values.load(start + tile, lanes, key);
        EACH_LANE {
          least = smaller(least, key[lane]);
          most = larger(most, key[lane]);
          u64 x = ((u64)key[lane] ^ values.bias()) + (start + tile + lane + 1) * 0x9E3779B97F4A7C15ull;
          x = (x ^ (x >> 32)) * 0xBF58476D1CE4E5B9ull;
          digest += x ^ (x >> 29);
        }
      }
      out[worker] = least;
      out[workers + worker] = most;
      out[2 * workers + worker] = (i64)digest;
    }
  }
};
