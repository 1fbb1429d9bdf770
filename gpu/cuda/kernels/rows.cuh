// How items are divided into rows, and long rows into tiles.
#pragma once
#include "common.cuh"

struct Rows {
  const u64* offsets;  // count + 1 boundaries; null if every row has `length` items
  u64 count, length;

  INLINE u64 start(u64 row) const { return offsets ? offsets[row] : row * length; }

  // The first ragged row in [low, high] that starts at or after `position`.
  INLINE u64 first_from(u64 position, u64 low, u64 high) const {
    while (low < high) {
      const u64 middle = low + (high - low) / 2;
      if (offsets[middle] < position)
        low = middle + 1;
      else
        high = middle;
    }
    return low;
  }

  INLINE u64 start_of_row_holding(u64 position) const {
    if (offsets) return offsets[first_from(position + 1, 0, count) - 1];
    return count == 1 ? 0 : position - position % length;
  }
};

struct Tile {
  u64 row_start, row_length;
  u32 slot;   // numbers the long rows, in no particular order
  u32 index;  // within its row; a row's tiles are listed one after another
};

struct Tiles {
  const Tile* list;  // null if there is just one row, of `length` items
  u64 length;

  INLINE Tile operator[](u64 number) const { return list ? list[number] : Tile{0, length, 0, u32(number)}; }
};
