// The whole radix sort of up to THREADS * ITEMS items in one block, so a small job is one launch.
// The encoded keys stay where they are in shared memory; only 16-bit positions move.
#include "ranking.cuh"

constexpr int TILE = THREADS * ITEMS;

struct BlockSortArgs {
  const Key* keys;
  Key* keys_out;
  const void* payload;  // null: each item carries its own position
  void* payload_out;
  u64 payload_bytes;
  u64 count;
  KeyOrder order;
};

KERNEL __launch_bounds__(THREADS) block_sort(const BlockSortArgs args) {
  const Ranking ranking{reinterpret_cast<u32*>(dynamic_shared())};
  Key* codes = reinterpret_cast<Key*>(dynamic_shared() + COUNTER_BYTES);
  u16* sources = reinterpret_cast<u16*>(codes + TILE);
  const int count = args.count;
  const int rounds = (count + THREADS - 1) / THREADS;
  const int own = warp_id() * WARP * rounds + lane_id();

  for (int i = threadIdx.x; i < rounds * THREADS; i += THREADS) {
    codes[i] = i < count ? args.order.encode(args.keys[i]) : Key(~0ull);
    sources[i] = i;
  }
  __syncthreads();

  for (int digit = 0; digit < DIGITS; ++digit) {
    u32 claims[ITEMS];
    u16 moved[ITEMS];
    ranking.clear();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (i >= rounds) break;
      moved[i] = sources[own + i * WARP];
      claims[i] = ranking.count(reinterpret_cast<const u8*>(codes + moved[i])[digit]);
    }
    __syncthreads();
    ranking.settle(ranking.bin_size());
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (i < rounds) sources[ranking.position(claims[i])] = moved[i];
    __syncthreads();
  }

  for (int i = threadIdx.x; i < count; i += THREADS) args.keys_out[i] = args.keys[sources[i]];
  if (!args.payload_bytes) return;
  with_width(args.payload_bytes, [&](auto zero) {
    using Payload = decltype(zero);
    const Payload* payload = static_cast<const Payload*>(args.payload);
    for (int i = threadIdx.x; i < count; i += THREADS)
      static_cast<Payload*>(args.payload_out)[i] = payload ? payload[sources[i]] : sources[i];
  });
}
