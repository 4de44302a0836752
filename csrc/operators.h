// The native operators. Arrays are dense and row-major; dualcast.ops has checked their shapes and indices.
#pragma once

#include <cstdint>

namespace dualcast {

struct Codebooks {
  const float* words;  // [levels, size, dim]
  int64_t levels, size, dim;

  const float* word(int64_t level, int64_t code) const { return words + (level * size + code) * dim; }
};

// latents [rows, dim] -> codes [rows, levels]. A row's codes do not depend on the other rows.
void rvq_encode(const float* latents, int64_t rows, const Codebooks& books, int64_t* codes, int threads);

// -> counts [levels, size], sums [levels, size, dim]
void codebook_stats(const float* latents, int64_t rows, const Codebooks& books, const int64_t* codes,
                    float* counts, float* sums, int threads);

// One k-means per family: family f owns points [point_starts[f], point_starts[f + 1]), and centres likewise.
struct Families {
  const int64_t *point_starts, *centre_starts;
  int64_t count, dim;
};

// Moves centres in place, and gives the number of points behind each in `sizes`.
void split_families(const float* points, const Families& families, int iterations, float* centres,
                    float* sizes, int threads);

struct Head {
  const float *weight, *bias;  // [tokens, width], [tokens]
  int64_t tokens, width;
};

// hidden [rows, width] -> tokens [rows], probs [rows, head.tokens]. Null uniforms pick the likeliest token.
void head_sample(const float* hidden, int64_t rows, const Head& head, const float* uniforms, int64_t* tokens,
                 float* probs, int threads);

struct Returns {
  const double *forecast, *realised, *volatility, *horizon;  // [rows]
  int64_t rows;
};

// Each gives rewards [rows].
void improvement_rewards(const Returns& returns, const double* fast, double floor, double* rewards);
void rank_rewards(const Returns& returns, double* rewards, int threads);
// Rationale r holds ids [starts[r], starts[r + 1]). A negative id is a financial token.
void format_rewards(const int64_t* ids, const int64_t* starts, const bool* closed, int64_t rows,
                    double* rewards);

struct Prices {
  const double *close, *open, *high, *low, *volume;  // NaN where unknown. All but close may be null.
};

// Whether the bars [starts[w], ends[w]) of each window may hold a fault. Nothing outside a window is read.
void screen(const Prices& prices, const int64_t* starts, const int64_t* ends, int64_t windows,
            bool* doubtful);

}  // namespace dualcast
