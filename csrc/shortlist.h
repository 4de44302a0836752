// Nearest-codeword search at int8 speed with float32 results, for AVX-512.
//
// Rows and codewords are rounded to one int8 grid, where VNNI measures all distances with a quarter of the
// instructions. Rounding changes a distance by no more than the two points moved, so only the codewords
// within that margin of the best can be nearest. Those few are scored as Loops::nearest scores them.
#pragma once

#include <vector>

#include "simd.h"

namespace dualcast {

class Shortlist {
 public:
  static constexpr int kMaxDim = 16, kMaxSize = 4096;
  static constexpr int kGroup = 16;  // Codewords are kept or ruled out together, one in each lane.
  static constexpr int kQuads = kMaxDim / 4;

  struct alignas(64) ExactGroup {
    float words[kMaxDim][kGroup];
    float half_norms[kGroup];
  };
  struct alignas(64) RoundedGroup {
    int32_t quads[kQuads][kGroup];  // Four int8 coordinates each.
    int32_t offsets[kGroup];        // Starts a score, so that it ends as row . word - |word|^2 / 2.
  };
  struct Grid {
    std::vector<ExactGroup> exact;
    std::vector<RoundedGroup> rounded;
    int64_t groups = 0, dim = 0;
    float scale = 0;                    // Steps per unit, or 0 if there is no grid.
    float max_shift = 0, max_norm = 0;  // Over the rounded codewords, in steps.
  };

  // Prepares to search `level` for about `rows` rows.
  Shortlist(const Level& level, int64_t rows);

  // The codes of Loops::nearest. False, with none written, where a shortlist is no help.
  bool nearest(const float* tile, int32_t* codes) const;

 private:
  Grid grid_;
};

}  // namespace dualcast
