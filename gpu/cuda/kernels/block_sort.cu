// Sorts as many whole short rows as fit a block, with one read and one write of global memory.
// The encoded keys stay put in shared memory and only 16-bit positions move: first by each digit
// of the key, then by row. It may work in place.
#include "ranking.cuh"
#include "rows.cuh"

constexpr int TILE = THREADS * ITEMS;

struct BlockSortArgs {
  const Key* keys;
  Key* keys_out;
  const void* payload;  // null: each item carries its position in its row
  void* payload_out;
  u64 payload_bytes;
  Rows rows;
  const u64* first_rows;  // of each window of TILE / 2 items, if the rows are ragged
  KeyOrder order;
};

struct Batch {
  u64 first_row, rows, first;
  int count;

  INLINE explicit Batch(const BlockSortArgs& args) {
    if (args.first_rows) {
      first_row = args.first_rows[blockIdx.x];
      rows = args.first_rows[blockIdx.x + 1] - first_row;
      // Only the last row can be a long one, since it runs past the window.
      if (rows && args.rows.start(first_row + rows) - args.rows.start(first_row + rows - 1) > TILE / 2) --rows;
    } else {
      const u32 most = TILE / u32(args.rows.length);
      first_row = u64(blockIdx.x) * most;
      rows = smaller<u64>(most, args.rows.count - first_row);
    }
    first = args.rows.start(first_row);
    count = args.rows.start(first_row + rows) - first;
  }

  // A label orders the rows: their number if that is a single digit, else where they start.
  INLINE int label_digits() const { return rows == 1 ? 0 : rows <= BINS ? 1 : 2; }

  INLINE u32 label(const Rows& all, u32 item) const {
    const u64 row = all.offsets ? all.first_from(first + item + 1, first_row + 1, first_row + rows) - 1
                                : first_row + item / u32(all.length);
    return rows <= BINS ? row - first_row : all.start(row) - first;
  }

  INLINE u32 row_start(const Rows& all, u32 label) const {
    return rows <= BINS ? all.start(first_row + label) - first : label;
  }
};

// Reads every item before it writes any.
template <class Item, class Read> INLINE void write_all(Item* out, int count, Read read) {
  Item items[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (int(i * THREADS + threadIdx.x) < count) items[i] = read(i * THREADS + threadIdx.x);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (int(i * THREADS + threadIdx.x) < count) out[i * THREADS + threadIdx.x] = items[i];
}

template <class Payload>
INLINE void write_payload(const BlockSortArgs& args, const Batch& batch, const u16* sources, const u16* labels) {
  const Payload* payload = static_cast<const Payload*>(args.payload);
  write_all(static_cast<Payload*>(args.payload_out) + batch.first, batch.count, [&](int i) {
    return payload ? payload[batch.first + sources[i]] : sources[i] - batch.row_start(args.rows, labels[i]);
  });
}

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) block_sort(const BlockSortArgs args) {
  const Ranking ranking{reinterpret_cast<u32*>(dynamic_shared())};
  Key* codes = reinterpret_cast<Key*>(dynamic_shared() + COUNTER_BYTES);
  u16* sources = reinterpret_cast<u16*>(codes + TILE);
  u16* labels = sources + TILE;
  const Batch batch(args);
  if (!batch.count) return;
  const int rounds = (batch.count + THREADS - 1) / THREADS;
  const int own = warp_id() * WARP * rounds + lane_id();

  // Padding has the last digit throughout, so it stays behind every real item.
#pragma unroll 8
  for (int i = threadIdx.x; i < rounds * THREADS; i += THREADS)
    codes[i] = i < batch.count ? args.order.encode(args.keys[batch.first + i]) : Key(~0ull);
  for (int i = threadIdx.x; i < rounds * THREADS; i += THREADS) {
    labels[i] = i < batch.count ? batch.label(args.rows, i) : 0xffff;
    sources[i] = i;
  }
  __syncthreads();

  for (int digit = 0; digit < DIGITS + batch.label_digits(); ++digit) {
    const u8* digits =
        digit < DIGITS ? reinterpret_cast<u8*>(codes) + digit : reinterpret_cast<u8*>(labels) + digit - DIGITS;
    const int stride = digit < DIGITS ? sizeof(Key) : sizeof(u16);
    u32 claims[ITEMS];
    u16 moved[ITEMS];
    ranking.clear();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      moved[i] = i < rounds ? sources[own + i * WARP] : 0;
      claims[i] = digits[moved[i] * stride];
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (i < rounds) claims[i] = ranking.count(claims[i]);
    __syncthreads();
    ranking.settle(ranking.bin_size());
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (i < rounds) sources[ranking.position(claims[i])] = moved[i];
    __syncthreads();
  }

  write_all(args.keys_out + batch.first, batch.count, [&](int i) { return args.keys[batch.first + sources[i]]; });
  if (args.payload_bytes == 4) write_payload<u32>(args, batch, sources, labels);
  if (args.payload_bytes == 8) write_payload<u64>(args, batch, sources, labels);
}
