// Shares rows out among the kernels that follow, so that the host never walks the offsets.
#include "rows.cuh"

struct TileListArgs {
  Rows rows;
  u64 longest_short_row, tile_items;
  Tile* list;
  u64* totals;  // zeroed; long rows in the high half, tiles in the low
};

KERNEL list_tiles(const TileListArgs args) {
  for (u64 row = grid_thread(); row < args.rows.count; row += grid_size()) {
    const u64 start = args.rows.start(row), length = args.rows.start(row + 1) - start;
    if (length <= args.longest_short_row) continue;
    const u32 tiles = (length + args.tile_items - 1) / args.tile_items;
    const u64 before = atomicAdd(args.totals, 1ull << 32 | tiles);
    for (u32 index = 0; index < tiles; ++index)
      args.list[u32(before) + index] = {start, length, u32(before >> 32), index};
  }
}

struct WindowListArgs {
  Rows rows;
  u64 window_items, windows;
  u64* first_rows;  // windows + 1
};

// A window is a fixed stretch of items, and owns the ragged rows that start in it.
KERNEL list_windows(const WindowListArgs args) {
  const u64 items = args.rows.offsets[args.rows.count];
  for (u64 window = grid_thread(); window <= args.windows; window += grid_size())
    args.first_rows[window] = args.rows.first_from(smaller(window * args.window_items, items), 0, args.rows.count);
}

struct HeadArgs {
  Rows rows;
  u64 items, reverse;
  u32* heads;  // zeroed; a bit for each position in a scan's direction
};

// A thread takes a few rows in a run, since short ones often share a word and then an atomic.
KERNEL mark_heads(const HeadArgs args) {
  constexpr int RUN = 4;
  for (u64 first = grid_thread() * RUN; first < args.rows.count; first += grid_size() * RUN) {
    u64 edges[RUN + 1];
#pragma unroll
    for (int i = 0; i <= RUN; ++i) edges[i] = args.rows.offsets[smaller(first + i, args.rows.count)];
    u64 word = 0;
    u32 bits = 0;
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if (edges[i] == edges[i + 1]) continue;
      const u64 head = args.reverse ? args.items - edges[i + 1] : edges[i];
      if (bits && head / 32 != word) atomicOr(&args.heads[word], bits), bits = 0;
      word = head / 32;
      bits |= 1u << head % 32;
    }
    if (bits) atomicOr(&args.heads[word], bits);
  }
}
