// A search among running sums that reads only 32 bytes of memory, nearly every time.
//
// A number's *place* rises with it. All but the low 8 bits of a place name a bucket, and those 8 are its
// *digit*. A bucket holds the digits of its first sums, and says where they begin.
#pragma once
#include "search.h"

struct alignas(8) Bucket {
  static constexpr int DIGITS = 26;

  u8 digit[DIGITS + 1];  // 255 after the bucket's last sum, and always at the end
  u8 first_high;
  u32 first_low;

  // The first sum in this bucket or a later one, or else the last sum.
  INLINE u64 first() const { return (u64)first_high << 32 | first_low; }

  INLINE u32 digits_below(u32 wanted) const {
    u32 at = 0;
    for (u32 left = DIGITS; left; left /= 2) at += (left - left / 2) & (0 - (u32)(digit[at + left / 2] < wanted));
    return at;
  }
};

// The table has one more bucket than the last sum's place needs.
struct Buckets {
  u64* table;
  u64 factor;
  u64 shift;

  INLINE Bucket* all() const { return (Bucket*)table; }
  INLINE u64 place(i64 x) const { return ((u64)x >> 10) * factor >> shift; }

  // slot = the first of the sums that is at least x. There must be one.
  template <int L> INLINE void find(const i64* sums, const i64 (&x)[L], int lanes, u64 (&slot)[L]) const {
    u64 number[L];
    u32 wanted[L];
    EACH_LANE number[lane] = place(x[lane]) >> 8, wanted[lane] = place(x[lane]) & 255;
    int which[L], unsure = 0;
    visit(all(), number, lanes, [&](int lane, const Bucket& bucket) {
      const u32 below = bucket.digits_below(wanted[lane]);
      slot[lane] = bucket.first() + below;
      which[unsure] = lane;
      unsure += (below == Bucket::DIGITS) | (bucket.digit[below] == wanted[lane]);
    });
    if (!unsure) return;
    // An equal digit, or a bucket too full to hold all of them, leaves it to the sums.
    lanes = L == 1 ? 1 : unsure;
    u64 at[L], left[L];
    EACH_LANE prefetch(sums + slot[which[lane]]), prefetch(all() + number[which[lane]] + 1);
    EACH_LANE {
      at[lane] = slot[which[lane]];
      left[lane] = sums[at[lane]] < x[which[lane]] ? all()[number[which[lane]] + 1].first() - at[lane] : 0;
    }
    bisect(at, left, lanes, [&](u64 i, int lane) { return sums[i] < x[which[lane]]; });
    EACH_LANE slot[which[lane]] = at[lane];
  }
};

// Writes bucket i of n running sums.
struct FillBuckets {
  Buckets buckets;
  const i64* sums;
  u64 n;

  template <int L> INLINE void run(u64 first, int lanes) const {
    const FillBuckets k = *this;
    u64 slot[1] = {0}, left[1] = {n - 1};
    bisect(slot, left, 1, [&](u64 i, int) { return k.buckets.place(k.sums[i]) < first << 8; });
    EACH_LANE {
      const u64 low = (first + lane) << 8;
      // Only the first lane searches. The others begin where the one before them ended.
      while (L > 1 && slot[0] < k.n - 1 && k.buckets.place(k.sums[slot[0]]) < low) ++slot[0];
      Bucket bucket;
      bucket.first_high = (u8)(slot[0] >> 32), bucket.first_low = (u32)slot[0];
      for (int i = 0; i < Bucket::DIGITS; ++i) {
        bucket.digit[i] = (u8)smaller<u64>(k.buckets.place(k.sums[smaller(slot[0] + i, k.n - 1)]) - low, 255);
      }
      bucket.digit[Bucket::DIGITS] = 255;
      k.buckets.all()[first + lane] = bucket;
    }
  }
};
