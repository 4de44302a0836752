// Codebook statistics, and the k-means problems of AFE that are built on them.
#include <algorithm>
#include <vector>

#include "operators.h"
#include "parallel.h"

namespace dualcast {

// One task per level: every sum then runs in row order, whatever the number of threads.
void codebook_stats(const float* latents, int64_t rows, const Codebooks& books, const int64_t* codes,
                    float* counts, float* sums, int threads) {
  const int64_t dim = books.dim;
  parallel_for(books.levels, threads, [&](int64_t task) {
    const int64_t level = books.levels - 1 - task;  // The deepest takes longest, so it starts first.
    float* level_sums = sums + level * books.size * dim;
    std::fill_n(level_sums, books.size * dim, 0.f);
    std::vector<int64_t> tally(books.size);
    std::vector<float> scratch(dim);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t* chosen = codes + row * books.levels;
      const float* residual = latents + row * dim;
      for (int64_t earlier = 0; earlier < level; ++earlier) {
        const float* word = books.word(earlier, chosen[earlier]);
        for (int64_t d = 0; d < dim; ++d) scratch[d] = residual[d] - word[d];
        residual = scratch.data();
      }
      float* sum = level_sums + chosen[level] * dim;
      for (int64_t d = 0; d < dim; ++d) sum[d] += residual[d];
      ++tally[chosen[level]];
    }
    std::copy(tally.begin(), tally.end(), counts + level * books.size);
  });
}

void split_families(const float* points, const Families& families, int iterations, float* centres,
                    float* sizes, int threads) {
  const int64_t dim = families.dim;
  parallel_for(families.count, threads, [&](int64_t family) {
    const int64_t first_point = families.point_starts[family], first_centre = families.centre_starts[family];
    const int64_t rows = families.point_starts[family + 1] - first_point;
    const int64_t parts = families.centre_starts[family + 1] - first_centre;
    const float* members = points + first_point * dim;
    float *means = centres + first_centre * dim, *counts = sizes + first_centre;
    const Codebooks book{means, 1, parts, dim};
    std::vector<int64_t> nearest(rows);
    std::vector<float> sums(parts * dim);
    for (int iteration = 0; iteration < iterations; ++iteration) {
      rvq_encode(members, rows, book, nearest.data(), 1);
      codebook_stats(members, rows, book, nearest.data(), counts, sums.data(), 1);
      for (int64_t i = 0; i < parts * dim; ++i) {
        if (counts[i / dim] > 0) means[i] = sums[i] / counts[i / dim];
      }
    }
  });
}

}  // namespace dualcast
