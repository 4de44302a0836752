#include "shortlist.h"

#include <climits>

#include "parallel.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX512)

using Grid = Shortlist::Grid;

constexpr int kGroup = Shortlist::kGroup, kQuads = Shortlist::kQuads;
constexpr int kLanes = 16, kVectors = kTile / kLanes;
constexpr int kMaxGroups = Shortlist::kMaxSize / kGroup;
constexpr int kMaxCandidates = 16 * kTile;  // Past this, scoring every codeword is faster.
constexpr float kHeadroom = 1.25f;          // Rows reach further than codewords, which are their means.

// 16 points on the grid.
struct Rounded {
  __m512i quads[kQuads];
  __m512 sum, squared_norm;
  __m512 shift;  // How far rounding and clipping moved each point.
};

inline __m512i lane_indices() {
  return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
}

inline Rounded round_to_grid(const float* columns, int64_t stride, const Grid& grid) {
  Rounded points = {};
  for (int d = 0; d < grid.dim; ++d) {
    const __m512 exact = _mm512_loadu_ps(columns + d * stride) * grid.scale;
    const __m512 clipped = _mm512_min_ps(_mm512_max_ps(exact, _mm512_set1_ps(-127)), _mm512_set1_ps(127));
    const __m512i steps = _mm512_cvtps_epi32(clipped);
    const __m512 rounded = _mm512_cvtepi32_ps(steps);
    points.quads[d / 4] |= _mm512_slli_epi32(steps & _mm512_set1_epi32(0xff), 8 * (d % 4));
    points.sum += rounded;
    points.squared_norm += rounded * rounded;
    points.shift += (exact - rounded) * (exact - rounded);
  }
  points.shift = _mm512_sqrt_ps(points.shift);
  return points;
}

void build_grid(const Level& level, Grid& grid) {
  __m512 extent = {};
  const __m512i starts = _mm512_mullo_epi32(lane_indices(), _mm512_set1_epi32(level.dim));
  const auto present = [size = level.size](int64_t g) -> __mmask16 {
    return (1u << std::min<int64_t>(kGroup, size - g * kGroup)) - 1;
  };
  for (int64_t g = 0; g < grid.groups; ++g) {
    auto& group = grid.exact[g];
    for (int d = 0; d < level.dim; ++d) {
      const __m512 column = _mm512_mask_i32gather_ps(_mm512_setzero_ps(), present(g), starts,
                                                     level.words + g * kGroup * level.dim + d, sizeof(float));
      _mm512_store_ps(group.words[d], column);
      extent = _mm512_max_ps(extent, _mm512_abs_ps(column));
    }
    _mm512_store_ps(group.half_norms, _mm512_mask_loadu_ps(_mm512_set1_ps(INFINITY), present(g),
                                                           level.half_norms + g * kGroup));
  }
  // Outside this range float32 scores underflow or overflow, and the margin below would not cover that.
  const float reach = _mm512_reduce_max_ps(extent);
  if (!(reach > 1e-12f && reach < 1e12f)) return;
  grid.scale = 127 / (kHeadroom * reach);

  __m512 shift = {}, squared_norm = {};
  for (int64_t g = 0; g < grid.groups; ++g) {
    const Rounded words = round_to_grid(grid.exact[g].words[0], kGroup, grid);
    std::memcpy(grid.rounded[g].quads, words.quads, sizeof words.quads);
    // VNNI takes rows unsigned, raised by 128, which adds 128 times a codeword's sum to its score.
    const __m512 offsets = words.sum * -128.f - words.squared_norm * 0.5f;
    _mm512_store_si512(grid.rounded[g].offsets,
                       _mm512_mask_cvtps_epi32(_mm512_set1_epi32(INT_MIN / 2), present(g), offsets));
    shift = _mm512_max_ps(shift, words.shift);
    squared_norm = _mm512_max_ps(squared_norm, words.squared_norm);
  }
  grid.max_shift = _mm512_reduce_max_ps(shift);
  grid.max_norm = std::sqrt(_mm512_reduce_max_ps(squared_norm));
}

// The least grid score that a row's nearest codeword can have, given the row's `best`. On the grid,
// distance^2 = |row|^2 - 2 score, to within 1. The last terms of each line cover float32 rounding.
inline __m512i least_score(const Rounded& rows, __m512i best, const Grid& grid) {
  const __m512 margin = rows.shift + grid.max_shift + 0.01f;
  const __m512 span = _mm512_sqrt_ps(rows.squared_norm) + grid.max_norm + margin;
  const __m512 to_best = _mm512_sqrt_ps(rows.squared_norm - 2.f * _mm512_cvtepi32_ps(best) + 1.f) + margin;
  const __m512 radius = _mm512_sqrt_ps(to_best * to_best + 1e-5f * span * span) + margin;
  // Overflow and NaN convert to INT_MIN, which rules nothing out.
  return _mm512_cvtps_epi32((rows.squared_norm - radius * radius) * 0.5f - 2.f);
}

// Writes group * kTile + row for each group that may hold a row's nearest codeword, in rising order.
int list_candidates(const float* tile, const Grid& grid, int32_t* candidates) {
  Rounded rows[kVectors];
  __m512i quads[kVectors][kQuads], best[kVectors], group_best[kMaxGroups][kVectors];
  for (int v = 0; v < kVectors; ++v) {
    rows[v] = round_to_grid(tile + v * kLanes, kTile, grid);
    for (int q = 0; q < kQuads; ++q) quads[v][q] = rows[v].quads[q] ^ _mm512_set1_epi8(-128);
    best[v] = _mm512_set1_epi32(INT_MIN);
  }
  for (int64_t g = 0; g < grid.groups; ++g) {
    const auto& group = grid.rounded[g];
    __m512i tops[kVectors];
    for (__m512i& top : tops) top = _mm512_set1_epi32(INT_MIN);
#pragma GCC unroll 1
    for (int w = 0; w < kGroup; ++w) {
      for (int v = 0; v < kVectors; ++v) {
        __m512i score = _mm512_set1_epi32(group.offsets[w]);
        for (int q = 0; q < kQuads; ++q) {
          score = _mm512_dpbusd_epi32(score, quads[v][q], _mm512_set1_epi32(group.quads[q][w]));
        }
        tops[v] = _mm512_max_epi32(tops[v], score);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      group_best[g][v] = tops[v];
      best[v] = _mm512_max_epi32(best[v], tops[v]);
    }
  }
  __m512i least[kVectors], pairs = lane_indices();
  for (int v = 0; v < kVectors; ++v) least[v] = least_score(rows[v], best[v], grid);
  int count = 0;
  for (int64_t g = 0; g < grid.groups && count <= kMaxCandidates; ++g) {
    for (int v = 0; v < kVectors; ++v) {
      const __mmask16 kept = _mm512_cmpge_epi32_mask(group_best[g][v], least[v]);
      // Merging into `pairs`: the zeroing form waits on its stale destination on Zen.
      _mm512_storeu_si512(candidates + count, _mm512_mask_compress_epi32(pairs, kept, pairs));
      count += __builtin_popcount(kept);
      pairs = _mm512_add_epi32(pairs, _mm512_set1_epi32(kLanes));
    }
  }
  return count;
}

void rescore(const float* tile, const Grid& grid, const int32_t* candidates, int count, int32_t* codes) {
  __m512 least[kTile];
  __m512i chosen[kTile] = {};
  for (__m512& score : least) score = _mm512_set1_ps(INFINITY);
  // A score is a chain of dependent instructions, so several run side by side. A repeat never wins.
  constexpr int kChains = 4;
  for (int first = 0; first < count; first += kChains) {
    uint32_t row[kChains], g[kChains];
    __m512 scores[kChains];
    for (int c = 0; c < kChains; ++c) {
      const uint32_t pair = candidates[std::min(first + c, count - 1)];
      row[c] = pair % kTile;
      g[c] = pair / kTile;
      scores[c] = _mm512_load_ps(grid.exact[g[c]].half_norms);
    }
    for (int64_t d = 0; d < grid.dim; ++d) {
      for (int c = 0; c < kChains; ++c) {
        const __m512 words = _mm512_load_ps(grid.exact[g[c]].words[d]);
        scores[c] = _mm512_fnmadd_ps(_mm512_set1_ps(tile[d * kTile + row[c]]), words, scores[c]);
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kChains; ++c) {
      const __mmask16 closer = _mm512_cmp_ps_mask(scores[c], least[row[c]], _CMP_LT_OQ);
      least[row[c]] = _mm512_min_ps(scores[c], least[row[c]]);
      chosen[row[c]] =
          _mm512_mask_add_epi32(chosen[row[c]], closer, _mm512_set1_epi32(g[c] * kGroup), lane_indices());
    }
  }
  for (int row = 0; row < kTile; ++row) {
    const __m512 lowest = _mm512_set1_ps(_mm512_reduce_min_ps(least[row]));
    codes[row] =
        _mm512_mask_reduce_min_epi32(_mm512_cmp_ps_mask(least[row], lowest, _CMP_EQ_OQ), chosen[row]);
  }
}

DUALCAST_END_TARGET
}  // namespace

Shortlist::Shortlist(const Level& level, int64_t rows) {
  // Smaller problems do not repay the set-up.
  const bool pays = level.dim > 4 && level.size >= 128 && rows >= 2 * kTile;
  if (active_isa() != Isa::avx512 || !pays || level.dim > kMaxDim || level.size > kMaxSize) return;
  grid_.dim = level.dim;
  grid_.groups = ceil_div(level.size, kGroup);
  grid_.exact.resize(grid_.groups);
  grid_.rounded.resize(grid_.groups);
  build_grid(level, grid_);
}

bool Shortlist::nearest(const float* tile, int32_t* codes) const {
  if (grid_.scale == 0) return false;
  int32_t candidates[kMaxCandidates + kTile];
  const int count = list_candidates(tile, grid_, candidates);
  if (count > kMaxCandidates) return false;
  rescore(tile, grid_, candidates, count, codes);
  return true;
}

}  // namespace dualcast
#else
dualcast::Shortlist::Shortlist(const Level&, int64_t) {}
bool dualcast::Shortlist::nearest(const float*, int32_t*) const { return false; }
#endif
