// Llama and Qwen3 layers with int8 weights. dualcast/ops/decoder.py holds the reference and the cache layout.
//
// Each product quantises a row of activations with its own scale and sums in integers, and everything else
// works row by row. A row's result therefore depends neither on the other rows nor on the thread count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "isa.h"

namespace dualcast {

constexpr int64_t kPanel = 48;     // Outputs packed together.
constexpr int64_t kRotation = 64;  // Inputs mixed by one Hadamard transform, which spreads out outliers.
constexpr int64_t kKeyBlock = 16;  // Keys are stored [block, head_dim, kKeyBlock]; segments start on a block.

struct Matrix {
  const int8_t* panels;  // [outputs / kPanel, inputs / 4, kPanel, 4]
  const float* scales;   // [outputs]
  const int32_t* sums;   // [outputs], of each output's weights
  int64_t inputs, outputs;
};

struct Layer {
  Matrix qkv, out, gate_up, down;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // The last two may be null.
};

struct Geometry {
  int64_t width, inner, heads, kv_heads, head_dim;
  float epsilon;
  const float *cos, *sin;  // [position, head_dim]
  const float* final_norm;
};

// A token attends to a shared prefix, to the earlier tokens of its own segment, and to itself.
struct Row {
  int32_t prefix_start, prefix_length, own_start, own_length;
};

// One layer's cache. Both arrays hold [kv_heads, cells * head_dim] values.
struct Cache {
  float *keys, *values;
  int64_t cells;
};

struct Activations {
  int8_t* values;  // [rows, inputs]
  float* scales;   // [rows]
  int64_t rows;
};

struct DecoderLoops {
  void (*rms_norm)(const float* source, const float* weight, int64_t size, float epsilon, float* target);
  // Overwrites `row`, writes its int8 form and returns the scale.
  float (*quantise)(float* row, int64_t size, int8_t* target);
  // Panels [first, last) of out [rows, matrix.outputs].
  void (*multiply)(const Activations& x, const Matrix& matrix, int64_t first, int64_t last, float* out);
  // Overwrites gate [size] with silu(gate) * up.
  void (*swiglu)(float* gate, const float* up, int64_t size);
  // Normalises and rotates a row of queries and keys in place, and stores its keys and values.
  // With `first_head` at g.heads, it leaves the queries alone.
  void (*remember)(float* qkv, const Row& row, const Layer& layer, const Geometry& g, const Cache& cache,
                   int64_t first_head);
  // `scores` has room for kMostHeads rows of the longest sequence plus two blocks.
  void (*attend)(const float* queries, const Row& row, const Geometry& g, const Cache& cache, float* scores,
                 float* out);
  // As `quantise`, for a row of weights.
  float (*quantise_weights)(float* row, int64_t size, int8_t* target);
};

constexpr int64_t kMostHeads = 3;  // Query heads that share one reading of the cache.

extern const DecoderLoops kPortableDecoder, kAvx2Decoder, kAvx512Decoder, kNeonDecoder;
const DecoderLoops& decoder_loops();

// Takes embeddings [count, width] through the layers, and gives out [wanted.size(), width] for the rows
// numbered in `wanted`, in rising order. The caches of the layers follow one another.
void run_layers(const Layer* layers, int64_t depth, const Geometry& g, const Row* rows, int64_t count,
                Cache cache, const float* embeddings, const std::vector<int64_t>& wanted, float* out,
                int threads);

// out [count, matrix.outputs] from rows [count, matrix.inputs], rounded as the layers round them.
void int8_product(const float* rows, int64_t count, const Matrix& matrix, float* out, int threads);

using Bfloat16 = uint16_t;

// A Matrix while it is written.
struct Packing {
  int8_t* panels;
  float* scales;
  int32_t* sums;
  int64_t inputs;
};

// Outputs [first, first + count) from rows [count, target.inputs] of float or Bfloat16. Every instruction set
// gives the same bits.
template <typename T>
void int8_pack(const T* rows, int64_t first, int64_t count, const Packing& target, int threads);

}  // namespace dualcast
