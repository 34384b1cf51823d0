// Every kernel, as X(exported name, struct).
#pragma once
#include "balance.h"
#include "distinct.h"
#include "marks.h"
#include "rates.h"
#include "rows.h"
#include "sorting.h"
#include "stages.h"
#include "tree.h"
#include "waiting_times.h"
#include "windows.h"

#define EACH_KERNEL(X)           \
  X(philox, Philox)              \
  X(positions, Positions)        \
  X(permute, Permute)            \
  X(summarize, Summarize)        \
  X(histogram, Histogram)        \
  X(unlock, Unlock)              \
  X(count_stages, CountStages)   \
  X(place_ids, PlaceIds)         \
  X(mark_ids, MarkIds)           \
  X(digits, Digits)              \
  X(waiting_times, WaitingTimes) \
  X(flag_repeats, FlagRepeats)   \
  X(gather_keys, GatherKeys)     \
  X(set_flags, SetFlags)         \
  X(pack_marks, PackMarks)       \
  X(unpack_marks, UnpackMarks)   \
  X(draw_blend, DrawBlend)       \
  X(size_rows, SizeRows)         \
  X(fill_rows, FillRows)         \
  X(key_labels, KeyLabels)       \
  X(fill_distinct, FillDistinct) \
  X(find_lengths, FindLengths)   \
  X(deal_sorted, DealSorted)     \
  X(draw_windows, DrawWindows)   \
  X(scale_weights, ScaleWeights) \
  X(find_bounds, FindBounds)     \
  X(fill_buckets, FillBuckets)   \
  X(draw_weighted, DrawWeighted) \
  X(record_update, RecordUpdate) \
  X(apply_update, ApplyUpdate)   \
  X(move_credits, MoveCredits)   \
  X(count_stripes, CountStripes) \
  X(draw_lap, DrawLap)           \
  X(claim_leaves, ClaimLeaves)   \
  X(write_leaves, WriteLeaves)   \
  X(sum_level, SumLevel)         \
  X(draw_tree, DrawTree)         \
  X(tree_chances, TreeChances)
