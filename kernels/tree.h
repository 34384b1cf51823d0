// A sum tree of weights that change while we draw from them.
//
// A leaf is the bit pattern of a double. A node has the same format, with the sign bit as a twelfth
// exponent bit, so no sum overflows. It is always recomputed from its 16 children, in integers: the
// tree is a function of its leaves, whatever their history, and is the same on every backend.
#pragma once
#include "weights.h"

constexpr int FAN_BITS = 4, FAN = 1 << FAN_BITS;
constexpr int GUARD_BITS = 6;  // 16 significands of 53 + 6 bits add up to less than 2^63

// The device's own counters, which a replayed CUDA graph keeps advancing.
enum Counter { POSITION, SEED, BAD_ENTRIES, UNIFORM_DRAWS };

// The levels lie root first, each padded with zeros to a multiple of 16.
struct Tree {
  u64* nodes;
  u64 n;
  u64 height;       // levels above the leaves
  u64 leaves_from;  // where the leaves begin

  INLINE u64* leaf(u64 id) const { return nodes + leaves_from + id; }
  INLINE u64 padded_size(u64 level) const { return (((n - 1) >> (FAN_BITS * level)) | (FAN - 1)) + 1; }
};

// The children of one node, as integers on the scale of the largest.
struct Children {
  u64 part[FAN];
  u64 total;
  i64 exponent;

  // Asks for the children that a later lane will read. A CPU drops a whole tile's requests at once.
  template <int L> static INLINE void fetch_ahead(const u64* level, const u64 (&node)[L], int lane, int lanes) {
    if (L == 1) return;
    const u64* child = level + FAN * node[smaller(lane + 12, lanes - 1)];
    prefetch(child);
    prefetch(child + FAN / 2);
    prefetch(child + FAN - 1);  // they need not start on a cache line
  }

  INLINE void read(const u64* child) {
    int top = 1;
    AS_VECTORS for (int i = 0; i < FAN; ++i) top = larger(top, (int)(child[i] >> 52));
    u64 sum = 0;
    AS_VECTORS for (int i = 0; i < FAN; ++i) {
      const u64 down = (u64)smaller<i64>(top - exponent_of(child[i]), 63);
      sum += part[i] = significand_of(child[i]) << GUARD_BITS >> down;
    }
    exponent = top;
    total = sum;
  }

  INLINE u64 sum() const {
    const int carry = larger(0, bit_length(total) - 53 - GUARD_BITS);
    return ((u64)(exponent - 1 + carry) << 52) + (total >> (GUARD_BITS + carry));
  }

  // A child in proportion to its part, so never one of weight zero.
  INLINE u64 pick(u64 random) const {
    i64 left = (i64)multiply_high(random, total), child = FAN - 1;
    for (int i = 0; i < FAN - 1; ++i) child -= (left -= (i64)part[i]) < 0;
    return (u64)child;
  }
};

// New weights for some samples. An id of -2^63 is padding.
struct Entries {
  const i64* ids;
  Values weights;

  static INLINE bool valid(u64 id, u64 n, i64 key) { return id < n && (u64)key < (u64)INFINITE_KEY; }
};

// Of entries for one sample, the last must win. So each first marks the leaf with its own number,
// above any weight, and the highest mark stays. Bad entries are counted instead.
struct ClaimLeaves {
  Tree tree;
  Entries entries;
  i64* counters;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    entries.weights.load(first, lanes, key);
    EACH_LANE prefetch(tree.leaf(smaller((u64)entries.ids[first + lane], tree.n - 1)));
    EACH_LANE {
      const u64 id = (u64)entries.ids[first + lane];
      if (Entries::valid(id, tree.n, key[lane])) raise_to(tree.leaf(id), TOP_BIT | (first + lane));
      else if (id != TOP_BIT) increment(counters + BAD_ENTRIES);
    }
  }
};

// The entry whose mark is on the leaf writes its weight there. With no ids, entry i is for leaf i.
struct WriteLeaves {
  Tree tree;
  Entries entries;

  template <int L> INLINE void run(u64 first, int lanes) const {
    i64 key[L];
    entries.weights.load(first, lanes, key);
    if (!entries.ids) {
      EACH_LANE *tree.leaf(first + lane) = (u64)key[lane];
      return;
    }
    EACH_LANE {
      const u64 id = (u64)entries.ids[first + lane];
      if (id < tree.n && *tree.leaf(id) == (TOP_BIT | (first + lane))) *tree.leaf(id) = (u64)key[lane];
    }
  }
};

// Recomputes the nodes of one level that are above the given samples, or with no ids node i.
// Threads that share a node write the same bits.
//
// Given `arrived`, a zero for each node above, a launch over a whole level does all levels above it too.
// Whoever finishes the last child of a node goes on to that node, so no thread waits for another.
struct SumLevel {
  Tree tree;
  const i64* ids;
  u64 level;
  u64 level_from;  // where the level begins
  u32* arrived;

  INLINE void climb(u64 node) const {
    u64 from = level_from;
    for (u64 own = level; own < tree.height; ++own) {
      const u64 eldest = node & ~(u64)(FAN - 1), nodes = ((tree.n - 1) >> (FAN_BITS * own)) + 1;
      const u64* children = tree.nodes + from + eldest;
      from -= tree.padded_size(own + 1), node /= FAN;
      if (!is_last_of((u32)smaller<u64>(nodes - eldest, FAN), arrived + from + node)) return;
      Children below;
      below.read(children);
      tree.nodes[from + node] = below.sum();
    }
  }

  template <int L> INLINE void run(u64 first, int lanes) const {
    u64* parents = tree.nodes + level_from;
    const u64* children = parents + tree.padded_size(level);
    u64 node[L];
    EACH_LANE {
      node[lane] = ids ? smaller((u64)ids[first + lane], tree.n - 1) >> (FAN_BITS * level) : first + lane;
    }
    EACH_LANE {
      Children::fetch_ahead(children, node, lane, lanes);
      Children below;
      below.read(children + FAN * node[lane]);
      parents[node[lane]] = below.sum();
    }
    if (arrived) EACH_LANE climb(node[lane]);
  }
};

// out[i] = a sample in proportion to its weight, for position counters[POSITION] + offset + i.
// Each level takes 64 fresh random bits. If all weights are zero, draws are uniform, and counted.
struct DrawTree {
  i64* out;
  Tree tree;
  i64* counters;
  u64 domain;
  u64 offset;

  template <int L> INLINE void run(u64 first, int lanes) const {
    const u64 position = (u64)counters[POSITION] + offset + first, seed = (u64)counters[SEED];
    const u64* level = tree.nodes;
    RandomWords<L> words;
    u64 node[L];
    EACH_LANE node[lane] = 0;
    for (u64 depth = 0; depth < tree.height; ++depth) {
      if (depth % 2 == 0) {
        EACH_LANE words.set_counter(lane, domain + depth / 2, position + lane);
        words.generate(seed, lanes);
      }
      if (tree.nodes[0] == 0) {
        EACH_LANE node[lane] = multiply_high(words.low(lane), tree.n);
        if (first == 0) increment(counters + UNIFORM_DRAWS);
        break;
      }
      level += tree.padded_size(tree.height - depth);
      // Only a draw that races an update on another stream can pass the level's last node.
      const u64 last = (tree.n - 1) >> (FAN_BITS * (tree.height - depth - 1));
      // Near the root there are fewer parents than lanes, so each is read only once.
      const bool shared = L > 1 && last / FAN < (u64)lanes;
      Children below[L];
      if (shared) {
        for (u64 parent = 0; parent <= last / FAN; ++parent) below[parent].read(level + FAN * parent);
      } else {
        EACH_LANE {
          Children::fetch_ahead(level, node, lane, lanes);
          below[lane].read(level + FAN * node[lane]);
        }
      }
      EACH_LANE {
        const u64 random = depth % 2 ? words.high(lane) : words.low(lane);
        node[lane] = smaller(FAN * node[lane] + below[shared ? node[lane] : lane].pick(random), last);
      }
    }
    EACH_LANE out[first + lane] = (i64)node[lane];
  }
};

// out[i] = the chance that one draw gives ids[i]; 0 for an id outside the tree.
struct TreeChances {
  double* out;
  Tree tree;
  const i64* ids;

  template <int L> INLINE void run(u64 first, int lanes) const {
    const u64 root = tree.nodes[0];
    EACH_LANE {
      const u64 id = (u64)ids[first + lane];
      const u64 leaf = id < tree.n ? *tree.leaf(id) : 0;
      const i64 down = smaller<i64>(exponent_of(root) - exponent_of(leaf), 2044);
      const double part = root ? (double)(i64)significand_of(leaf) : (double)(id < tree.n);
      const double whole = (double)(i64)(root ? significand_of(root) : tree.n);
      // 2^-down in two factors, since it may be too small for one normal double.
      out[first + lane] = part / whole * double_of((1023 - down / 2) << 52) *
                          double_of((1023 - (down - down / 2)) << 52);
    }
  }
};
