// A shuffle that keeps neighbours near each other, for slow storage.
#pragma once
#include "permute.h"

// The items are cut into blocks of `size`, which are shuffled. Then those of each `window` blocks in a row
// are shuffled together. The last block may be short, so it is put at the end of a random window instead.
struct Blocks {
  Divisor size;
  Divisor window;

  static INLINE u64 image(u64 x, u64 n, u64 key_low, u64 key_high) {
    u64 one[1] = {x};
    Permutation{n, key_low, key_high}.apply(one, 1);
    return one[0];
  }

  // Returns which of n items stands at place x. Each window has a key of its own from `seed` and `domain`.
  INLINE u64 pick(u64 x, u64 n, u64 key_low, u64 key_high, u64 seed, u64 domain) const {
    u64 in_last = n - 1;
    const u64 last = size.divide(in_last), missing = size.value - 1 - in_last;
    u64 chosen = multiply_high(key_high, last + 1);
    const u64 short_window = window.divide(chosen);
    const u64 short_place = smaller((short_window + 1) * window.value - 1, last);
    if (x + missing >= (short_place + 1) * size.value) x += missing;

    u64 rest = x, place = size.divide(rest);
    const u64 number = window.divide(place), first = number * window.value;
    const u64 length = smaller(window.value, last + 1 - first) * size.value - (number == short_window ? missing : 0);
    RandomWords<1> words;
    words.set_counter(0, domain, key_low + number);
    words.generate(seed, 1);
    rest = image(x - first * size.value, length, words.low(0), words.high(0));
    place = first + size.divide(rest);
    return (place == short_place ? last : image(place - (place > short_place), last, key_low, key_high)) * size.value + rest;
  }
};
