// The tokenizer's operators: patches to tokens, tokens to patches, and one step of fitting.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "isa.h"
#include "operators.h"
#include "parallel.h"

namespace dualcast::codec {

constexpr int64_t kPatch = 16, kLevels = 3;
constexpr int64_t kLine = 16;   // Floats in a cache line.
constexpr int64_t kBlock = 64;  // Bytes in one, and so the codewords whose rounded scores share it.

constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

// A matrix padded with zeros to whole cache lines of columns, and to as many rows.
class Plane {
 public:
  Plane(int64_t rows, int64_t columns);
  Plane(const float* values, int64_t rows, int64_t columns);

  float* operator[](int64_t row) { return reinterpret_cast<float*>(lines_.data()) + row * columns; }
  const float* operator[](int64_t row) const { return const_cast<Plane&>(*this)[row]; }

  void read(const float* values, int64_t rows, int64_t columns);
  void write(float* values, int64_t rows, int64_t columns) const;
  Plane transposed() const;

  int64_t rows, columns;

 private:
  struct alignas(64) Line {
    float values[kLine];
  };
  std::vector<Line> lines_;
};

// A matrix at any strides, so that a transpose costs nothing.
struct Operand {
  const float* values;
  int64_t row_stride, column_stride;
};

inline Operand plain(const Plane& plane) { return {plane[0], plane.columns, 1}; }
inline Operand flipped(const Plane& plane) { return {plane[0], 1, plane.columns}; }

inline constexpr float kZeroLine[kLine] = {};
inline constexpr Operand kZero{kZeroLine, 0, 0};

// The weights of y = x direct + relu(x up' + bias) down, or their gradients.
template <typename Float>
struct Arrays {
  Float *direct, *up, *bias, *down;  // [inputs, outputs], [hidden, inputs], [hidden], [hidden, outputs]
  int64_t inputs, hidden, outputs;

  Arrays<const float> frozen() const { return {direct, up, bias, down, inputs, hidden, outputs}; }
};

struct Network {
  explicit Network(const Arrays<const float>& weights);
  // These fill every row of `hidden` and `y`.
  void widen(const Plane& x, Plane& hidden) const;
  void apply(const Plane& x, Plane& hidden, Plane& y) const;

  Plane direct, up, bias, down;  // As in Arrays, but `up` is [inputs, hidden].
};

struct Model {
  Arrays<const float> encoder, decoder;
  Codebooks books;
};

// A level after the first. With the earlier codewords a and b, codeword c scores
//   (latent - a - b) . c - |c|^2 / 2  =  (latent . c - |c|^2 / 2) + (-a . c) + (-b . c).
// The first term serves all of a patch's candidates, and the others are looked up. Each is rounded to a byte,
// modulo 256, since only their sum has to fit.
struct Scores {
  struct alignas(64) Block {
    uint8_t bytes[kBlock];
  };

  Scores(const Codebooks& books, int64_t level);
  const Block* looked_up(int64_t earlier, int64_t code) const { return &tables[earlier][code * blocks]; }

  int64_t size, dim, blocks;
  Plane words;
  std::vector<std::vector<Block>> tables;
  float scale = 0;   // Steps of a byte per unit of score.
  float reach = -1;  // The greatest squared length of a residual whose scores fit in a byte.

  // The products are of 16-bit integers. For each block, `fixed` has four lines for each pair of dimensions,
  // and four for the terms that the sums start from.
  std::vector<Block> fixed;
  float row_scale = 0;
  int shift = 16;   // The bits of a sum that lie below a step.
  float slack = 0;  // How many steps those integers can move two scores apart.
};

// One try at a patch's codes.
struct Candidate {
  int32_t codes[kLevels];
  float error;  // The squared length of its residual.
};

// The candidates of a few patches. Those of one patch are neighbours.
struct Beam {
  Beam(int64_t patches, int64_t width, const Scores& scores);

  int64_t patches, width;
  std::vector<Candidate> candidates;
  Plane residuals;
  std::vector<Scores::Block> shared;  // [patches, blocks]: the term of the scores that has the latent.

  // Scratch for one patch.
  std::vector<Scores::Block> sums;
  std::vector<float> tops;
  std::vector<uint64_t> masks, best;
};

struct Loops {
  // product = base + left right. `base` is a plain matrix, which may be `product`, one row for all, or kZero.
  void (*multiply)(const Operand& left, const Plane& right, const Operand& base, Plane& product);
  // Rounded scores [count, blocks] of the first `count` rows, a multiple of 4. Meanwhile it fetches the rows
  // of the latest table that `beam`, if given, is about to need.
  void (*round_scores)(const Plane& rows, int64_t count, const Scores& scores, bool with_norms,
                       const Beam* beam, Scores::Block* out);
  // Completes candidates that have their first codes, and moves each patch's closest to its first place.
  void (*complete)(const Plane& latents, const Plane& first, const Scores& second, const Scores& third,
                   Beam& beam);
  // Gives each row zero mean and unit variance in place, and writes the factors that it was scaled by.
  void (*renormalise)(Plane& shapes, float* factors);
  // Turns renormalised shapes into the gradient of `weight` times their squared error, before renormalising.
  void (*shape_gradient)(Plane& shapes, const float* factors, const Plane& wanted, float weight);
  // Carries a gradient from the quantised rows to the latents by the rotation trick, and adds that of
  // `weight` times their squared distance.
  void (*latent_gradient)(Plane& gradient, const Plane& latents, const Plane& quantised, float weight);
  void (*relu)(Plane& hidden);
  // Zeroes the gradient where `hidden` is zero, and adds its rows to `sum`.
  void (*relu_gradient)(Plane& gradient, const Plane& hidden, Plane& sum);
};

extern const Loops kPortableLoops, kAvx2Loops, kAvx512Loops;
const Loops& active_loops();

// Writes the sum of the codewords of codes [kLevels].
void add_codewords(const Codebooks& books, const int64_t* codes, float* sum);

// The constants of a patch's split into a summary point and a shape.
struct Scaling {
  double min_volatility, max_drift, volatility_weight;
};

// A fitted tokenizer, with all that depends only on its weights worked out. Safe to share between threads.
class Codec {
 public:
  // points [size, 2] and regimes [size, 2] are each summary token's place, and its drift and volatility.
  Codec(const Model& model, const float* points, const double* regimes, int64_t candidates, Scaling scaling);

  // patches [rows, kPatch] -> tokens [rows, 1 + kLevels]. False if a patch is not finite.
  bool encode(const double* patches, int64_t rows, int64_t* tokens, int threads) const;
  // The reverse. False if a token is out of range.
  bool decode(const int64_t* tokens, int64_t rows, double* patches, int threads) const;

 private:
  // Every `stride`-th of some codewords, for a full scan.
  struct Hand {
    Hand(const float* words, int64_t size, int64_t dim, int64_t stride);
    void nearest(const float* tile, int64_t rows, int32_t* codes) const;

    std::vector<float> words, half_norms;
    int64_t dim;
  };

  bool encode_tile(const double* patches, int64_t rows, int64_t* tokens) const;

  const Scaling scaling_;
  const Network encoder_, decoder_;
  const std::vector<float> words_;
  const Codebooks books_;
  const std::vector<double> regimes_;
  const Hand summary_;
  std::vector<Hand> hands_;
  const Plane first_;
  const Scores second_, third_;
};

// The state of a fit. The arrays are the caller's, and every step updates them in place.
class Fit {
 public:
  struct Part {
    Arrays<float> weights, gradients;
  };
  struct Averages {
    float *codebooks, *counts, *sums;  // [kLevels, size, dim], [kLevels, size], [kLevels, size, dim]
    int64_t size;
  };

  Fit(const Part& encoder, const Part& decoder, const Averages& averages, float commitment);

  // shapes [rows, kPatch] -> latents [rows, dim]. False, with nothing updated, if a latent is not finite.
  bool step(const float* shapes, int64_t rows, double learning_rate, float weight, float* latents,
            int threads);

 private:
  void descend(double learning_rate);
  void average(const float* latents, int64_t rows, const int64_t* codes, float weight, int threads);

  const Part encoder_, decoder_;
  const Averages averages_;
  const Model model_;
  const float commitment_;
  std::vector<float> means_, squares_;  // Adam's moments.
  int64_t steps_ = 0;
};

}  // namespace dualcast::codec
