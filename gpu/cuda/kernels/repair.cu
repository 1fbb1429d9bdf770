// Wide keys that are sorted on their leading digits alone are nearly in order: only short runs
// of ties are left, and one pass ranks each item within its run.
// Compiled with ITEMS for each thread, for 8-byte keys.
#include "key_order.cuh"

constexpr int TILE = THREADS * ITEMS;
constexpr int LONGEST_RUN = 32;

struct RepairArgs {
  const Key* keys;
  Key* keys_out;  // null: only the payload is wanted, widened to 8 bytes
  const void* payload;
  void* payload_out;
  u64 payload_bytes, count;
  u64 unsorted_bits;  // a mask of the low bits that no pass has looked at
  u64* gave_up;       // zeroed; set if a longer run is out of order, and the output is then void
  KeyOrder order;
};

// How far the item at `code` must move. It has `before` and `after` neighbours, up to LONGEST_RUN.
INLINE int displacement(const RepairArgs& args, const Key* code, int before, int after) {
  const Key own = *code;
  const auto ties = [&](int at) { return (code[at] ^ own) <= args.unsorted_bits; };
  // Nearly every run has three items at most. A neighbour on the wrong side can only be a tie.
  if (!ties(-2) && !ties(2)) return (code[1] < own) - (code[-1] > own);
  int left = 0, right = 0, move = 0;
  // Deep inside a long run, such as one of equal keys, there is no need to walk it.
  if (before == LONGEST_RUN && ties(-LONGEST_RUN)) left = LONGEST_RUN;
  if (after == LONGEST_RUN && ties(LONGEST_RUN)) right = LONGEST_RUN;
  if (left + right < LONGEST_RUN) {
    for (; left < before && ties(-left - 1); ++left) move -= code[-left - 1] > own;
    for (; right < after && ties(right + 1); ++right) move += code[right + 1] < own;
  }
  if (left + right < LONGEST_RUN) return move;
  if (after && code[1] < own) *args.gave_up = 1;
  return 0;
}

template <class Payload, bool Carries> INLINE void repair_tile(const RepairArgs& args, Key* codes) {
  const u64 first = u64(blockIdx.x) * TILE;
  const int before = smaller<u64>(first, LONGEST_RUN), rest = smaller<u64>(args.count - first, TILE + LONGEST_RUN);
  Key keys[ITEMS];
  Payload payload[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const u64 index = first + smaller<int>(i * THREADS + threadIdx.x, rest - 1);
    keys[i] = args.keys[index];
    if (Carries) payload[i] = static_cast<const Payload*>(args.payload)[index];
  }
  if (threadIdx.x < 2 * LONGEST_RUN) {
    const int slot = int(threadIdx.x) - LONGEST_RUN + (threadIdx.x < LONGEST_RUN ? 0 : TILE);
    codes[slot] = slot < -before ? 0 : slot >= rest ? ~Key(0) : args.order.encode((args.keys + first)[slot]);
  }
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = i * THREADS + threadIdx.x;
    codes[slot] = slot < rest ? args.order.encode(keys[i]) : ~Key(0);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int slot = i * THREADS + threadIdx.x;
    if (slot >= rest) break;
    const int move =
        displacement(args, codes + slot, smaller(before + slot, LONGEST_RUN), smaller(rest - 1 - slot, LONGEST_RUN));
    const u64 target = first + (slot + move);
    if (args.keys_out) args.keys_out[target] = keys[i];
    if (Carries && args.keys_out) static_cast<Payload*>(args.payload_out)[target] = payload[i];
    if (Carries && !args.keys_out) static_cast<u64*>(args.payload_out)[target] = payload[i];
  }
}

KERNEL __launch_bounds__(THREADS) repair_ties(const RepairArgs args) {
  __shared__ Key codes[LONGEST_RUN + TILE + LONGEST_RUN];
  if (args.payload_bytes == 0) repair_tile<u32, false>(args, codes + LONGEST_RUN);
  if (args.payload_bytes == 4) repair_tile<u32, true>(args, codes + LONGEST_RUN);
  if (args.payload_bytes == 8) repair_tile<u64, true>(args, codes + LONGEST_RUN);
}
