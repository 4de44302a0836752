// The bodies of Loops. Each simd_<set>.cpp includes this file in its own anonymous namespace.

#include "simd_math.h"

// A register block is kHigh x kWide accumulators: half of the registers.
constexpr int kWide = 4, kHigh = kLanes == 16 ? 4 : 2;

// Searches kVectors vectors of a tile's rows, kWords codewords at a time.
template <int kVectors, int kWords>
inline void nearest_block(const float* tile, const Level& level, int32_t* codes) {
  Floats least[kVectors];
  Ints chosen[kVectors] = {};
  for (Floats& score : least) score = splat(INFINITY);
  for (int64_t first = 0; first < level.size; first += kWords) {
    const float* words[kWords];
    Floats scores[kWords][kVectors];
    for (int w = 0; w < kWords; ++w) {
      // Past the end the last codeword repeats, and a repeat never wins.
      const int64_t code = std::min(first + w, level.size - 1);
      words[w] = level.words + code * level.dim;
      for (int v = 0; v < kVectors; ++v) scores[w][v] = splat(level.half_norms[code]);
    }
    int64_t d = 0;
    do {
      for (int v = 0; v < kVectors; ++v) {
        const Floats rows = load(tile + d * kTile + v * kLanes);
        for (int w = 0; w < kWords; ++w) scores[w][v] = fmadd(-rows, splat(words[w][d]), scores[w][v]);
      }
    } while (++d < level.dim);
#pragma GCC unroll 8
    for (int w = 0; w < kWords; ++w) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Ints closer = scores[w][v] < least[v];
        least[v] = closer ? scores[w][v] : least[v];
        chosen[v] = closer ? Ints{} + static_cast<int32_t>(first + w) : chosen[v];
      }
    }
  }
  std::memcpy(codes, chosen, sizeof chosen);
}

inline void nearest(const float* tile, int64_t rows, const Level& level, int32_t* codes) {
  int64_t row = 0;
  for (; rows - row > kHigh / 2 * kLanes; row += kHigh * kLanes) {
    nearest_block<kHigh, kWide>(tile + row, level, codes + row);
  }
  for (; row < rows; row += kLanes) nearest_block<1, 8>(tile + row, level, codes + row);
}

// Logits of kRows rows for the tokens [first, first + kWide) that lie below `last`.
template <int kRows>
inline void logit_block(const float* hidden, const Head& head, int64_t first, int64_t last, float* logits) {
  const float* weights[kWide];
  for (int w = 0; w < kWide; ++w) weights[w] = head.weight + std::min(first + w, last - 1) * head.width;
  Floats sums[kRows][kWide] = {};
  const int64_t whole = head.width / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
    Floats inputs[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) inputs[r] = load(hidden + r * head.width + i);
#pragma GCC unroll 4
    for (int w = 0; w < kWide; ++w) {
      const Floats weight = load(weights[w] + i);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) sums[r][w] = fmadd(inputs[r], weight, sums[r][w]);
    }
  }
  float dots[kRows][kWide];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int w = 0; w < kWide; ++w) dots[r][w] = total(sums[r][w]);
  }
  for (int r = 0; r < kRows; ++r) {
    for (int w = 0; w < kWide && first + w < last; ++w) {
      float dot = dots[r][w];
      for (int64_t i = whole; i < head.width; ++i)
        dot = std::fma(hidden[r * head.width + i], weights[w][i], dot);
      logits[r * head.tokens + first + w] = dot + head.bias[first + w];
    }
  }
}

// Blocks as high as the registers allow, and then lower ones for the rows that are left.
template <int kRows = 3 * kHigh / 2>
inline void logits(const float* hidden, int64_t rows, const Head& head, int64_t first, int64_t last,
                   float* out) {
  for (; rows >= kRows; rows -= kRows, hidden += kRows * head.width, out += kRows * head.tokens) {
    for (int64_t token = first; token < last; token += kWide)
      logit_block<kRows>(hidden, head, token, last, out);
  }
  if constexpr (kRows > 1) logits<(kRows + 1) / 2>(hidden, rows, head, first, last, out);
}

inline float softmax(float* row, int64_t size) {
  Floats tops = splat(-INFINITY), sums = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats values = load(row + i, size - i, -INFINITY);
    tops = greater(values, tops);
  }
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats powers = exp_nonpositive(load(row + i, size - i, -INFINITY) - top);
    store(row + i, size - i, powers);
    sums += powers;
  }
  const float sum = total(sums), scale = 1 / sum;
  for (int64_t i = 0; i < size; ++i) row[i] *= scale;
  return top + std::log(sum);
}
