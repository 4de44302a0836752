// The bodies of DecoderLoops. Each decoder_<set>.cpp includes this file in its own anonymous namespace, after
// simd_math.h and after defining kTileRows, kZeroPoint and dot4().

void rms_norm(const float* source, const float* weight, int64_t size, float epsilon, float* target) {
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) squares = fmadd(load(source + i), load(source + i), squares);
  const float scale = 1 / std::sqrt(total(squares) / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    store(target + i, kLanes, load(source + i) * scale * load(weight + i));
  }
}

inline void butterflies(const float* __restrict source, float* __restrict target) {
  for (int i = 0; i < kRotation / 2; ++i) {
    target[i] = source[2 * i] + source[2 * i + 1];
    target[i + kRotation / 2] = source[2 * i] - source[2 * i + 1];
  }
}

// Multiplies each block by a Hadamard matrix, and returns the largest magnitude.
inline float rotate(float* __restrict row, int64_t size) {
  Floats tops = {};
  for (float* block = row; block < row + size; block += kRotation) {
    alignas(64) float spare[kRotation];
    for (int span = 1; span < kRotation; span *= 4) {
      butterflies(block, spare);
      butterflies(spare, block);
    }
    for (int i = 0; i < kRotation; i += kLanes) {
      const Floats magnitudes = reinterpret_cast<Floats>(reinterpret_cast<Ints>(load(block + i)) & INT32_MAX);
      tops = greater(magnitudes, tops);
    }
  }
  float top = 1e-30f;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  return top;
}

float quantise(float* __restrict row, int64_t size, int8_t* __restrict target) {
  const float top = rotate(row, size), inverse = 127 / top;
  // Truncating after adding 128.5 rounds to the nearest integer.
  for (int64_t i = 0; i < size; ++i) {
    target[i] = static_cast<int8_t>(static_cast<int32_t>(row[i] * inverse + 128.5f) - 128 + kZeroPoint);
  }
  return top / 127;
}

// The inverse of a Hadamard matrix is itself over kRotation.
float quantise_weights(float* __restrict row, int64_t size, int8_t* __restrict target) {
  constexpr float kWhole = 3 << 22;  // Near it, floats are whole numbers, so adding it rounds half to even.
  const float step = rotate(row, size) / 127;
  for (int64_t i = 0; i < size; ++i) {
    target[i] = static_cast<int8_t>(static_cast<int32_t>(row[i] / step + kWhole - kWhole));
  }
  return step / kRotation;
}

constexpr int kTileVectors = 3;
constexpr int64_t kStepBytes = 4 * kPanel;

// kRows rows by kTileVectors vectors of outputs from `column` on. Fetches `ahead_step` bytes of `ahead` a
// step.
template <int kRows>
void multiply_tile(const int8_t* x, const float* x_scales, const Matrix& matrix, int64_t column,
                   const int8_t* ahead, int64_t ahead_step, float* out) {
  const int64_t inputs = matrix.inputs;
  const int8_t* weights = matrix.panels + column / kPanel * kPanel * inputs + column % kPanel * 4;
  Ints sums[kRows][kTileVectors] = {};
  int64_t k = 0;
  do {
    __builtin_prefetch(ahead, 0, 2);
    if (kRows <= 4) {
      __builtin_prefetch(ahead + 64, 0, 2);
      __builtin_prefetch(ahead + 128, 0, 2);
    }
    Ints packed[kTileVectors];
#pragma GCC unroll 3
    for (int v = 0; v < kTileVectors; ++v) std::memcpy(&packed[v], weights + v * sizeof(Ints), sizeof(Ints));
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      int32_t four;
      std::memcpy(&four, x + r * inputs + k, 4);
#pragma GCC unroll 3
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = dot4(sums[r][v], Ints{} + four, packed[v]);
    }
    weights += kStepBytes;
    ahead += ahead_step;
  } while ((k += 4) < inputs);
#pragma GCC unroll 3
  for (int v = 0; v < kTileVectors; ++v) {
    Ints offsets;
    std::memcpy(&offsets, matrix.sums + column + v * kLanes, sizeof offsets);
    const Floats scales = load(matrix.scales + column + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats exact = __builtin_convertvector(sums[r][v] - kZeroPoint * offsets, Floats);
      store(out + r * matrix.outputs + column + v * kLanes, kLanes, exact * scales * x_scales[r]);
    }
  }
}

template <int kRows, typename... Arguments>
inline void multiply_rows(int64_t rows, const Arguments&... arguments) {
  if (rows >= kRows) return multiply_tile<kRows>(arguments...);
  if constexpr (kRows > 1) multiply_rows<kRows - 1>(rows, arguments...);
}

void multiply(const Activations& x, const Matrix& matrix, int64_t first, int64_t last, float* out) {
  // The weights come from main memory. The tiles of one panel each fetch a share of the next, so that
  // reading overlaps arithmetic. A lone tile has no arithmetic to hide behind and fetches just ahead.
  const int64_t panel_bytes = kPanel * matrix.inputs, tiles = (x.rows + kTileRows - 1) / kTileRows;
  for (int64_t panel = first; panel < last; ++panel) {
    const int8_t* ahead = matrix.panels + panel * panel_bytes + (tiles > 1 ? panel_bytes : 4096);
    for (int64_t row = 0; row < x.rows; row += kTileRows, ahead += panel_bytes / tiles) {
      for (int64_t column = panel * kPanel; column < (panel + 1) * kPanel; column += kTileVectors * kLanes) {
        multiply_rows<kTileRows>(x.rows - row, x.values + row * matrix.inputs, x.scales + row, matrix, column,
                                 ahead, kStepBytes / tiles, out + row * matrix.outputs);
      }
    }
  }
}

void swiglu(float* gate, const float* up, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats x = load(gate + i), decay = exp_nonpositive(x > 0 ? -x : x);
    store(gate + i, kLanes, (x > 0 ? x : x * decay) / (1 + decay) * load(up + i));
  }
}

void remember(float* qkv, const Row& row, const Layer& layer, const Geometry& g, const Cache& cache,
              int64_t first_head) {
  const int64_t dim = g.head_dim, half = dim / 2, cell = row.own_start + row.own_length;
  const int64_t angles = (row.prefix_length + row.own_length) * dim;
  for (int64_t head = first_head; head < g.heads + g.kv_heads; ++head) {
    float* x = qkv + head * dim;
    if (layer.query_norm) rms_norm(x, head < g.heads ? layer.query_norm : layer.key_norm, dim, g.epsilon, x);
    for (int64_t i = 0; i < half; i += kLanes) {
      const Floats low = load(x + i), high = load(x + half + i);
      const Floats cos = load(g.cos + angles + i), sin = load(g.sin + angles + i);
      store(x + i, kLanes, low * cos - high * sin);
      store(x + half + i, kLanes, high * cos + low * sin);
    }
  }
  for (int64_t head = 0; head < g.kv_heads; ++head) {
    const float* key = qkv + (g.heads + head) * dim;
    float* block = cache.keys + (head * cache.cells + cell - cell % kKeyBlock) * dim;
    for (int64_t d = 0; d < dim; ++d) block[d * kKeyBlock + cell % kKeyBlock] = key[d];
    std::memcpy(cache.values + (head * cache.cells + cell) * dim, key + g.kv_heads * dim,
                dim * sizeof(float));
  }
}

struct Segment {
  int64_t start, length;
};

// Writes whole vectors: what lies past a segment's end is overwritten by the next one, or never read.
template <int kHeads>
inline void score_segment(const float* queries, const float* keys, Segment segment, int64_t dim,
                          int64_t stride, float* scores) {
  const float scale = 1 / std::sqrt(static_cast<float>(dim));
  for (int64_t i = 0; i < segment.length; i += kLanes) {
    const float* block = keys + (segment.start + i - i % kKeyBlock) * dim + i % kKeyBlock;
    Floats even[kHeads] = {}, odd[kHeads] = {};
    for (int64_t d = 0; d < dim; d += 2) {
      const Floats first = load(block + d * kKeyBlock), second = load(block + (d + 1) * kKeyBlock);
#pragma GCC unroll 3
      for (int h = 0; h < kHeads; ++h) {
        even[h] = fmadd(first, splat(queries[h * dim + d]), even[h]);
        odd[h] = fmadd(second, splat(queries[h * dim + d + 1]), odd[h]);
      }
    }
#pragma GCC unroll 3
    for (int h = 0; h < kHeads; ++h) store(scores + h * stride + i, kLanes, (even[h] + odd[h]) * scale);
  }
}

// Turns scores into unnormalised weights in place, and returns their sum.
inline float exponentiate(float* scores, int64_t length) {
  store(scores + length, kLanes, splat(-INFINITY));
  Floats tops = splat(-INFINITY), sums = {};
  for (int64_t i = 0; i < length; i += kLanes) tops = greater(load(scores + i), tops);
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (int64_t i = 0; i < length; i += kLanes) {
    const Floats weights = exp_nonpositive(load(scores + i) - top);
    store(scores + i, kLanes, weights);
    sums += weights;
  }
  return total(sums);
}

template <int kHeads>
void attend_heads(const float* queries, const Row& row, int64_t dim, const float* keys, const float* values,
                  float* scores, float* out) {
  const Segment prefix{row.prefix_start, row.prefix_length}, own{row.own_start, row.own_length + 1};
  const int64_t length = prefix.length + own.length, stride = length + kKeyBlock;
  score_segment<kHeads>(queries, keys, prefix, dim, stride, scores);
  score_segment<kHeads>(queries, keys, own, dim, stride, scores + prefix.length);
  float shares[kHeads];
  for (int h = 0; h < kHeads; ++h) shares[h] = 1 / exponentiate(scores + h * stride, length);

  constexpr int kVectors = kLanes == 16 ? 4 : 2;  // head_dim is a multiple of 64.
  for (int64_t d = 0; d < dim; d += kVectors * kLanes) {
    Floats sums[kHeads][kVectors] = {};
    for (int64_t i = 0; i < length; ++i) {
      const float* value =
          values + (i < prefix.length ? prefix.start + i : own.start + i - prefix.length) * dim;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Floats part = load(value + d + v * kLanes);
#pragma GCC unroll 3
        for (int h = 0; h < kHeads; ++h) sums[h][v] = fmadd(part, splat(scores[h * stride + i]), sums[h][v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 3
      for (int h = 0; h < kHeads; ++h) store(out + h * dim + d + v * kLanes, kLanes, sums[h][v] * shares[h]);
    }
  }
}

void attend(const float* queries, const Row& row, const Geometry& g, const Cache& cache, float* scores,
            float* out) {
  const int64_t group = g.heads / g.kv_heads, dim = g.head_dim;
  const int64_t together = group % 3 == 0 ? 3 : group % 2 == 0 ? 2 : 1;
  const auto run = together == 3 ? attend_heads<3> : together == 2 ? attend_heads<2> : attend_heads<1>;
  for (int64_t head = 0; head < g.heads; head += together) {
    const int64_t offset = head / group * cache.cells * dim;
    run(queries + head * dim, row, dim, cache.keys + offset, cache.values + offset, scores, out + head * dim);
  }
}

constexpr DecoderLoops kDecoderLoops = {rms_norm, quantise, multiply,        swiglu,
                                        remember, attend,   quantise_weights};
