// RVQ search. A tile of rows stays in cache through all the levels, and no score outlives its register.
#include <vector>

#include "operators.h"
#include "parallel.h"
#include "shortlist.h"
#include "simd.h"

namespace dualcast {
namespace {

constexpr int64_t kTaskRows = 2 * kTile;

std::vector<float> half_norms_of(const Codebooks& books) {
  std::vector<float> halves(books.levels * books.size);
  for (size_t i = 0; i < halves.size(); ++i) {
    const float* word = books.words + i * books.dim;
    float sum = 0;
    for (int64_t d = 0; d < books.dim; ++d) sum += word[d] * word[d];
    halves[i] = sum / 2;
  }
  return halves;
}

class Encoder {
 public:
  Encoder(const Codebooks& books, int64_t rows) : books_(books), half_norms_(half_norms_of(books)) {
    for (int64_t index = 0; index < books.levels; ++index) shortlists_.emplace_back(level(index), rows);
  }

  // Encodes up to kTile rows, with `tile` as scratch.
  void encode(const float* latents, int64_t rows, float* tile, int64_t* codes) const {
    const int64_t dim = books_.dim;
    for (int64_t row = 0; row < kTile; ++row) {
      const float* latent = latents + std::min(row, rows - 1) * dim;
      for (int64_t d = 0; d < dim; ++d) tile[d * kTile + row] = latent[d];
    }
    for (int64_t index = 0; index < books_.levels; ++index) {
      int32_t chosen[kTile];
      if (!shortlists_[index].nearest(tile, chosen)) loops_.nearest(tile, kTile, level(index), chosen);
      for (int64_t row = 0; row < rows; ++row) codes[row * books_.levels + index] = chosen[row];
      if (index + 1 == books_.levels) break;
      for (int64_t row = 0; row < kTile; ++row) {
        const float* word = books_.word(index, chosen[row]);
        for (int64_t d = 0; d < dim; ++d) tile[d * kTile + row] -= word[d];
      }
    }
  }

 private:
  Level level(int64_t index) const {
    return {books_.word(index, 0), &half_norms_[index * books_.size], books_.size, books_.dim};
  }

  const Loops& loops_ = active_loops();
  const Codebooks books_;
  const std::vector<float> half_norms_;
  std::vector<Shortlist> shortlists_;
};

}  // namespace

void rvq_encode(const float* latents, int64_t rows, const Codebooks& books, int64_t* codes, int threads) {
  struct alignas(64) Column {
    float rows[kTile];
  };
  const Encoder encoder(books, rows);
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task) {
    std::vector<Column> tile(books.dim);
    const int64_t end = std::min(rows, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; row += kTile) {
      encoder.encode(latents + row * books.dim, std::min(kTile, end - row),
                     reinterpret_cast<float*>(tile.data()), codes + row * books.levels);
    }
  });
}

}  // namespace dualcast
