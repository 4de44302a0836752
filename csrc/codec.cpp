// Encoding and decoding. A tile of patches goes through every stage while it is in cache.
#include "codec.h"

#include <atomic>

#include "simd.h"

namespace dualcast::codec {
namespace {

constexpr int64_t kTokens = 1 + kLevels;
constexpr int64_t kBeamPatches = kLine;  // The table rows of more would not stay in the L2 cache.

float squared_norm(const float* word, int64_t dim) {
  float sum = 0;
  for (int64_t d = 0; d < dim; ++d) sum += word[d] * word[d];
  return sum;
}

float longest(const Codebooks& books, int64_t level) {
  float most = 0;
  for (int64_t code = 0; code < books.size; ++code) {
    most = std::max(most, squared_norm(books.word(level, code), books.dim));
  }
  return std::sqrt(most);
}

// Adds in pairs, which is exact for equal values and four additions deep.
double add_up(const double (&values)[kPatch]) {
  double eighths[8];
  for (int i = 0; i < 8; ++i) eighths[i] = values[i] + values[i + 8];
  return ((eighths[0] + eighths[4]) + (eighths[2] + eighths[6])) +
         ((eighths[1] + eighths[5]) + (eighths[3] + eighths[7]));
}

// Writes a patch's shape, and its summary point into a column of a tile. False if it is not finite.
bool normalise(const double* patch, const Scaling& scaling, float* shape, float* point) {
  double centred[kPatch], squares[kPatch];
  std::copy_n(patch, kPatch, centred);
  const double drift = add_up(centred) / kPatch, root = std::sqrt(double{kPatch});
  for (int i = 0; i < kPatch; ++i) {
    centred[i] -= drift;
    squares[i] = centred[i] * centred[i];
  }
  const double spread = std::max(std::sqrt(add_up(squares)) / root, scaling.min_volatility);
  const double volatility = std::max(spread, std::abs(drift) / scaling.max_drift), inverse = 1 / spread;
  for (int i = 0; i < kPatch; ++i) shape[i] = centred[i] * inverse;
  point[0] = std::rint(root * drift / volatility * 1e9) / 1e9;
  point[kTile] = std::rint(scaling.volatility_weight * std::log(volatility) * 1e9) / 1e9;
  return std::isfinite(spread);
}

}  // namespace

const Loops& active_loops() {
#ifdef DUALCAST_X86
  if (active_isa() == Isa::avx512) return kAvx512Loops;
  if (active_isa() == Isa::avx2) return kAvx2Loops;
#endif
  return kPortableLoops;
}

Plane::Plane(int64_t rows, int64_t columns)
    : rows(round_up(rows, kLine)),
      columns(round_up(columns, kLine)),
      lines_(this->rows * this->columns / kLine) {}

Plane::Plane(const float* values, int64_t rows, int64_t columns) : Plane(rows, columns) {
  read(values, rows, columns);
}

void Plane::read(const float* values, int64_t height, int64_t width) {
  if (width == columns) {
    std::copy_n(values, height * width, (*this)[0]);
  } else {
    for (int64_t row = 0; row < height; ++row) std::copy_n(values + row * width, width, (*this)[row]);
  }
  std::fill((*this)[height], (*this)[rows], 0.f);
}

void Plane::write(float* values, int64_t height, int64_t width) const {
  if (width == columns) {
    std::copy_n((*this)[0], height * width, values);
  } else {
    for (int64_t row = 0; row < height; ++row) std::copy_n((*this)[row], width, values + row * width);
  }
}

Plane Plane::transposed() const {
  Plane result(columns, rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) result[column][row] = (*this)[row][column];
  }
  return result;
}

Network::Network(const Arrays<const float>& weights)
    : direct(weights.direct, weights.inputs, weights.outputs),
      up(Plane(weights.up, weights.hidden, weights.inputs).transposed()),
      bias(weights.bias, 1, weights.hidden),
      down(weights.down, weights.hidden, weights.outputs) {}

void Network::widen(const Plane& x, Plane& hidden) const {
  const Loops& loops = active_loops();
  loops.multiply(plain(x), up, {bias[0], 0, 1}, hidden);
  loops.relu(hidden);
}

void Network::apply(const Plane& x, Plane& hidden, Plane& y) const {
  const Loops& loops = active_loops();
  widen(x, hidden);
  loops.multiply(plain(hidden), down, kZero, y);
  loops.multiply(plain(x), direct, plain(y), y);
}

void add_codewords(const Codebooks& books, const int64_t* codes, float* __restrict sum) {
  const float *a = books.word(0, codes[0]), *b = books.word(1, codes[1]), *c = books.word(2, codes[2]);
  for (int64_t d = 0; d < books.dim; ++d) sum[d] = a[d] + b[d] + c[d];
}

Scores::Scores(const Codebooks& books, int64_t level)
    : size(books.size),
      dim(books.dim),
      blocks(ceil_div(size, kBlock)),
      words(books.word(level, 0), size, dim),
      tables(level, std::vector<Block>(size * blocks)),
      fixed(blocks * (words.columns / 2 + 1) * 4) {
  // A residual is seldom much over twice as long as the codewords fitted to it. One that is, or any residual
  // if integers cannot resolve this level, meets all the codewords in float32.
  const double radius = longest(books, level), length = 2.25 * radius;
  double latent = length;
  for (int64_t earlier = 0; earlier < level; ++earlier) latent += longest(books, earlier);
  constexpr double kLongest = 32000, kSteps = 120;
  const double bits = std::floor(std::log2(kLongest * kLongest * length / (kSteps * latent)));
  // Rounding moves each of two vectors by up to sqrt(dim) / 2. The last term covers float32.
  const double apart = 2 * (level + 1) * std::sqrt(dim) * kLongest / std::exp2(bits) + 0.05;
  if (radius > 1e-12 && latent < 1e12 && bits >= 16 && apart < 10) {
    // Scores lie within length x radius of -radius^2 / 2. The rest of a byte is left for rounding.
    scale = kSteps / (length * radius);
    reach = length * length;
    row_scale = kLongest / latent;
    shift = bits;
    slack = apart;
  }
  const double step = std::exp2(shift), word_scale = reach > 0 ? scale * step / row_scale : 0;
  const int64_t pairs = words.columns / 2;
  for (int64_t i = 0; i < blocks * kBlock; ++i) {
    // Four vectors of 32-bit lanes are packed into one of bytes, which interleaves them.
    const auto lane = [&](int64_t pair) {
      return fixed[(i / kBlock * (pairs + 1) + pair) * 4 + i % 4].bytes + i % kBlock / 4 * 4;
    };
    const float* word = words[std::min(i, size - 1)];
    for (int64_t d = 0; d < dim; ++d) {
      const int16_t value = std::lrint(word[d] * word_scale);
      std::memcpy(lane(d / 2) + d % 2 * sizeof value, &value, sizeof value);
    }
    const uint32_t start =
        std::llrint((128.5 + (radius * radius - squared_norm(word, dim)) / 2 * scale) * step);
    std::memcpy(lane(pairs), &start, sizeof start);
  }
  for (int64_t earlier = 0; earlier < level; ++earlier) {
    Plane negated(books.word(earlier, 0), size, dim);
    std::transform(negated[0], negated[size], negated[0], std::negate<>());
    active_loops().round_scores(negated, size, *this, false, nullptr, tables[earlier].data());
  }
}

Beam::Beam(int64_t patches, int64_t width, const Scores& scores)
    : patches(patches),
      width(width),
      candidates(patches * width),
      residuals(patches * width, scores.dim),
      shared(patches * scores.blocks),
      sums(width * scores.blocks),
      tops(width),
      masks(round_up(width * scores.blocks, 64)),
      best(width) {}

Codec::Hand::Hand(const float* source, int64_t size, int64_t dim, int64_t stride) : dim(dim) {
  for (int64_t code = 0; code < size; code += stride) {
    words.insert(words.end(), source + code * dim, source + (code + 1) * dim);
    half_norms.push_back(squared_norm(source + code * dim, dim) / 2);
  }
}

void Codec::Hand::nearest(const float* tile, int64_t rows, int32_t* codes) const {
  const Level level{words.data(), half_norms.data(), static_cast<int64_t>(half_norms.size()), dim};
  dualcast::active_loops().nearest(tile, rows, level, codes);
}

Codec::Codec(const Model& model, const float* points, const double* regimes, int64_t candidates,
             Scaling scaling)
    : scaling_(scaling),
      encoder_(model.encoder),
      decoder_(model.decoder),
      words_(model.books.word(0, 0), model.books.word(kLevels, 0)),
      books_{words_.data(), kLevels, model.books.size, model.books.dim},
      regimes_(regimes, regimes + 2 * books_.size),
      summary_(points, books_.size, 2, 1),
      first_(books_.words, books_.size, books_.dim),
      second_(books_, 1),
      third_(books_, 2) {
  for (int64_t k = 0; k < candidates; ++k) {
    hands_.emplace_back(books_.word(0, k), books_.size - k, books_.dim, candidates);
  }
}

bool Codec::encode_tile(const double* patches, int64_t rows, int64_t* tokens) const {
  const int64_t width = hands_.size(), dim = books_.dim;
  Plane shapes(rows, kPatch), hidden(rows, encoder_.up.columns), latents(rows, dim), tile(dim, kTile);
  for (int64_t row = 0; row < rows; ++row) {
    if (!normalise(patches + row * kPatch, scaling_, shapes[row], tile[0] + row)) return false;
  }
  std::vector<int32_t> codes(width * kTile);
  summary_.nearest(tile[0], rows, codes.data());
  for (int64_t row = 0; row < rows; ++row) tokens[row * kTokens] = codes[row];

  encoder_.apply(shapes, hidden, latents);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t d = 0; d < dim; ++d) tile[d][row] = latents[row][d];
  }
  for (int64_t k = 0; k < width; ++k) hands_[k].nearest(tile[0], rows, &codes[k * kTile]);

  Beam beam(kBeamPatches, width, second_);
  Plane some(kBeamPatches, dim);
  for (int64_t first = 0; first < rows; first += kBeamPatches) {
    beam.patches = std::min(kBeamPatches, rows - first);
    some.read(latents[first], beam.patches, latents.columns);
    for (int64_t patch = 0; patch < beam.patches; ++patch) {
      for (int64_t k = 0; k < width; ++k) {
        beam.candidates[patch * width + k].codes[0] = codes[k * kTile + first + patch] * width + k;
      }
    }
    active_loops().complete(some, first_, second_, third_, beam);
    for (int64_t patch = 0; patch < beam.patches; ++patch) {
      std::copy_n(beam.candidates[patch * width].codes, kLevels, tokens + (first + patch) * kTokens + 1);
    }
  }
  return true;
}

bool Codec::encode(const double* patches, int64_t rows, int64_t* tokens, int threads) const {
  const int64_t most = rows < threads * kTile ? kBeamPatches : kTile;
  std::atomic<bool> finite{true};
  parallel_for(ceil_div(rows, most), threads, [&](int64_t task) {
    const int64_t first = task * most, count = std::min(most, rows - first);
    if (!encode_tile(patches + first * kPatch, count, tokens + first * kTokens)) finite = false;
  });
  return finite;
}

bool Codec::decode(const int64_t* tokens, int64_t rows, double* patches, int threads) const {
  constexpr int64_t kRows = 128;
  std::atomic<bool> known{true};
  parallel_for(ceil_div(rows, kRows), threads, [&](int64_t task) {
    const int64_t count = std::min(kRows, rows - task * kRows), *own = tokens + task * kRows * kTokens;
    if (std::any_of(own, own + count * kTokens,
                    [&](int64_t code) { return code < 0 || code >= books_.size; })) {
      known = false;
      return;
    }
    Plane quantised(count, books_.dim), hidden(count, decoder_.up.columns), shapes(count, kPatch);
    for (int64_t row = 0; row < count; ++row) add_codewords(books_, own + row * kTokens + 1, quantised[row]);
    decoder_.apply(quantised, hidden, shapes);
    float factors[kRows];
    active_loops().renormalise(shapes, factors);
    for (int64_t row = 0; row < count; ++row) {
      const double drift = regimes_[2 * own[row * kTokens]],
                   volatility = regimes_[2 * own[row * kTokens] + 1];
      double* patch = patches + (task * kRows + row) * kPatch;
      for (int i = 0; i < kPatch; ++i) patch[i] = drift + volatility * shapes[row][i];
    }
  });
  return known;
}

}  // namespace dualcast::codec
