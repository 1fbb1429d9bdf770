// The least that proves a context alive: a launch, a store and a copy back.
#include "common.cuh"

struct EchoArgs {
  u64* out;
  u64 word;
};

KERNEL echo(const EchoArgs args) { *args.out = args.word; }
