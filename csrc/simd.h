// The inner loops, compiled once per instruction set from simd_loops.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "isa.h"
#include "operators.h"

namespace dualcast {

// Rows searched together. A tile is stored [dim, kTile], so that each vector lane follows one row.
constexpr int64_t kTile = 64;

struct Level {
  const float *words, *half_norms;  // [size, dim], [size]
  int64_t size, dim;
};

struct Loops {
  // codes [kTile]: for at least the first `rows`, the first codeword with the least half_norm - row . word.
  void (*nearest)(const float* tile, int64_t rows, const Level& level, int32_t* codes);
  // Columns [first, last) of logits [rows, head.tokens]. Every row is summed in the same order.
  void (*logits)(const float* hidden, int64_t rows, const Head& head, int64_t first, int64_t last,
                 float* logits);
  // Turns logits into probabilities in place, and returns their log-sum-exp.
  float (*softmax)(float* row, int64_t size);
};

extern const Loops kPortableLoops, kAvx2Loops, kAvx512Loops;

inline const Loops& active_loops() {
#ifdef DUALCAST_X86
  if (active_isa() == Isa::avx512) return kAvx512Loops;
  if (active_isa() == Isa::avx2) return kAvx2Loops;
#endif
  return kPortableLoops;
}

}  // namespace dualcast
