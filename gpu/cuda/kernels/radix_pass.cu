// One stable pass of a least-significant-digit radix sort that reads and writes each item once
// (Adinets and Merrill's Onesweep). A block ranks a tile, learns from the tiles before it where
// its bins go, and writes them out through shared memory so that the stores coalesce.
// Compiled with PAYLOAD_BYTES (0, 4 or 8) and ITEMS for each thread.
#include "ranking.cuh"

using Payload = Unsigned<PAYLOAD_BYTES ? PAYLOAD_BYTES : 4>;

constexpr int TILE = THREADS * ITEMS;

// A status word holds a flag and a count, so one launch takes fewer than 2^30 items.
constexpr u32 OWN_COUNT = 1u << 30, RUNNING_COUNT = 1u << 31, COUNT_MASK = OWN_COUNT - 1;

struct PassArgs {
  const Key* keys;
  Key* keys_out;
  const Payload* payload;  // null: each item carries its own position
  Payload* payload_out;
  u64 first, count;      // the items of this launch
  const u64* bin_starts;
  u64* next_bin_starts;  // for the launch that takes the items after these
  u32* ticket;           // zeroed
  volatile u32* status;  // [tiles][BINS], zeroed
  u64 shift;
  KeyOrder order;
};

// How many items of this thread's bin lie in earlier tiles.
INLINE u32 look_back(const volatile u32* status, int tile) {
  constexpr int WINDOW = 4;  // reads in flight; each costs a round trip to the L2 cache
  u32 before = 0;
  for (int next = tile - 1; next >= 0;) {
    u32 words[WINDOW];
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) words[i] = status[larger(next - i, 0) * BINS + threadIdx.x];
    bool usable = true;
#pragma unroll
    for (int i = 0; i < WINDOW; ++i) {
      usable = usable && words[i] != 0 && next >= 0;
      if (usable) {
        before += words[i] & COUNT_MASK;
        next = words[i] & RUNNING_COUNT ? -1 : next - 1;
      }
    }
  }
  return before;
}

template <bool Full> INLINE void sort_tile_by_digit(const PassArgs& args, u32 tile, u64 first, int present, u64* targets) {
  // The staging area reuses the counters' memory once every position is known.
  const Ranking ranking{reinterpret_cast<u32*>(dynamic_shared())};
  Key* staged_keys = reinterpret_cast<Key*>(dynamic_shared());
  Payload* staged_payload = reinterpret_cast<Payload*>(staged_keys + TILE);
  const int shift = args.shift;
  const int own = warp_id() * WARP * ITEMS + lane_id();
  const auto holds = [&](int i) { return Full || own + i * WARP < present; };

  Key keys[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) keys[i] = holds(i) ? args.keys[first + own + i * WARP] : 0;
  ranking.clear();

  // Padding takes the last digit, so it ranks behind every real item.
  u32 slots[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) slots[i] = ranking.count(holds(i) ? args.order.digit(keys[i], shift) : BINS - 1);
  __syncthreads();

  const u32 size = ranking.bin_size();
  if (threadIdx.x < BINS) args.status[tile * BINS + threadIdx.x] = size | OWN_COUNT;
  const u32 start = ranking.settle(size);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) slots[i] = ranking.position(slots[i]);
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) staged_keys[slots[i]] = keys[i];
  if (PAYLOAD_BYTES) {
    Payload payload[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const u64 index = first + own + i * WARP;
      payload[i] = args.payload && holds(i) ? args.payload[index] : Payload(index);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) staged_payload[slots[i]] = payload[i];
  }

  if (threadIdx.x < BINS) {
    const u64 bin_start = args.bin_starts[threadIdx.x];
    const u32 before = look_back(args.status, tile);
    args.status[tile * BINS + threadIdx.x] = (before + size) | RUNNING_COUNT;
    targets[threadIdx.x] = bin_start + before - start;
    if (tile == gridDim.x - 1) args.next_bin_starts[threadIdx.x] = bin_start + before + size;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = i * THREADS + threadIdx.x;
    if (!Full && slot >= present) break;
    const Key key = staged_keys[slot];
    const u64 target = targets[args.order.digit(key, shift)] + slot;
    args.keys_out[target] = key;
    if (PAYLOAD_BYTES) args.payload_out[target] = staged_payload[slot];
  }
}

KERNEL __launch_bounds__(THREADS, RESIDENT_BLOCKS) radix_pass(const PassArgs args) {
  __shared__ u64 targets[BINS];
  const u32 tile = take_ticket(args.ticket);
  const u64 skipped = u64(tile) * TILE;
  if (args.count - skipped >= TILE)
    sort_tile_by_digit<true>(args, tile, args.first + skipped, TILE, targets);
  else
    sort_tile_by_digit<false>(args, tile, args.first + skipped, args.count - skipped, targets);
}
