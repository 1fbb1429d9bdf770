// Kernels that move items without looking at them.
#include "rows.cuh"

struct GatherArgs {
  const void* items;
  void* out;
  const void* order;  // positions within rows
  u64 order_bytes, count, word_bytes, words_per_item;
  Rows rows;
};

KERNEL gather(const GatherArgs args) {
  with_width(args.word_bytes, [&](auto zero) {
    using Word = decltype(zero);
    for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
      const u64 position =
          args.order_bytes == 4 ? static_cast<const u32*>(args.order)[i] : static_cast<const u64*>(args.order)[i];
      const u64 source = args.rows.start_of_row_holding(i) + position;
      for (u64 word = 0; word < args.words_per_item; ++word)
        static_cast<Word*>(args.out)[i * args.words_per_item + word] =
            static_cast<const Word*>(args.items)[source * args.words_per_item + word];
    }
  });
}

// Axes of length 1 are left out, so this many cover 2^48 items.
constexpr int MAX_AXES = 48;

struct TransposeArgs {
  const void* items;
  void* out;
  u64 count, item_bytes;
  u64 widens;  // to 8 bytes
  u64 rank;
  struct {
    u64 length, stride;
  } axes[MAX_AXES];  // the output's fastest axis first; strides are the input's, in items
};

KERNEL transpose(const TransposeArgs args) {
  with_width(args.item_bytes, [&](auto zero) {
    using Item = decltype(zero);
    for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
      u64 source = 0, rest = i;
      for (u32 axis = 0; axis < args.rank; ++axis) {
        source += rest % args.axes[axis].length * args.axes[axis].stride;
        rest /= args.axes[axis].length;
      }
      const Item item = static_cast<const Item*>(args.items)[source];
      if (args.widens)
        static_cast<u64*>(args.out)[i] = item;
      else
        static_cast<Item*>(args.out)[i] = item;
    }
  });
}

struct SwapArgs {
  void* items;
  u64 count, item_bytes;
};

KERNEL swap_bytes(const SwapArgs args) {
  with_width(args.item_bytes, [&](auto zero) {
    using Item = decltype(zero);
    Item* items = static_cast<Item*>(args.items);
    for (u64 i = grid_thread(); i < args.count; i += grid_size()) {
      u64 item = items[i], swapped = 0;
      for (u32 byte = 0; byte < sizeof(Item); ++byte, item >>= 8) swapped = swapped << 8 | (item & 0xff);
      items[i] = Item(swapped);
    }
  });
}

struct WidenArgs {
  const u32* positions;
  u64* out;
  u64 count;
};

KERNEL widen(const WidenArgs args) {
#pragma unroll 4
  for (u64 i = grid_thread(); i < args.count; i += grid_size()) args.out[i] = args.positions[i];
}
