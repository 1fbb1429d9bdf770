// Before a scan that counts items or fills gaps, marks those that are there. After it, fetches the ones that it chose,
// or the total of each row.
#include "items.cuh"
#include "rows.cuh"

struct MarkPresentArgs {
  Items items;
  const u8* nulls;  // or none
  u64 count, gives_positions, absent;
  void* out;
};

KERNEL mark_present(const MarkPresentArgs args) {
  for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
    const u64 word = args.items.word(i);
    const bool is_present = !(args.nulls && args.nulls[i]) && !(args.items.kind == TIME && word == NOT_A_TIME);
    if (args.gives_positions) {
      const double number = args.items.number(word);
      static_cast<u64*>(args.out)[i] = is_present && number == number ? i : args.absent;
    } else {
      static_cast<u8*>(args.out)[i] = is_present;
    }
  }
}

struct TakeArgs {
  Items items;
  u64 count;
  const u64* positions;
  u64 filler;
  void* out;
  u8* nulls;  // or none
};

KERNEL take_items(const TakeArgs args) {
  for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
    const u64 position = args.positions[i];
    const u64 word = position < args.count ? args.items.word(position) : args.filler;
    with_width(args.items.bytes, [&](auto zero) { static_cast<decltype(zero)*>(args.out)[i] = decltype(zero)(word); });
    if (args.nulls) args.nulls[i] = position >= args.count;
  }
}

struct RowEndsArgs {
  Items items;
  Rows rows;
  u64 stride, first, filler;
  void* out;
};

KERNEL take_row_ends(const RowEndsArgs args) {
  for (u64 row = grid_thread(); row < args.rows.count; row += grid_size()) {
    const u64 start = args.rows.start(row / args.stride) * args.stride + row % args.stride;
    const u64 length = args.rows.offsets ? args.rows.offsets[row + 1] - start : args.rows.length;
    const u64 word = length ? args.items.word(start + (args.first ? 0 : (length - 1) * args.stride)) : args.filler;
    with_width(args.items.bytes, [&](auto zero) { static_cast<decltype(zero)*>(args.out)[row] = decltype(zero)(word); });
  }
}
