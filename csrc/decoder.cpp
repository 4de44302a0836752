#include "decoder.h"

#include <memory>
#include <numeric>

#include "parallel.h"

namespace dualcast {
namespace {

constexpr int64_t kMostRows = 144;  // More would push a layer's activations out of the L2 cache.
constexpr int64_t kRowsPerTask = 4;

float widen(float value) { return value; }

float widen(Bfloat16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  float wide;
  std::memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// Uninitialised memory that starts on a cache line.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : lines_(new Line[ceil_div(count * sizeof(T), sizeof(Line))]) {}
  T* at(int64_t index) const { return reinterpret_cast<T*>(lines_.get()) + index; }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
};

class Pass {
 public:
  Pass(const Layer& layer, const Geometry& g, int64_t rows, int64_t longest, int threads)
      : g_(g),
        threads_(threads),
        row_size_(std::max({g.width, g.inner, g.heads * g.head_dim})),
        scores_size_(kMostHeads * (longest + 2 * kKeyBlock)),
        products_(rows * std::max({layer.qkv.outputs, layer.gate_up.outputs, layer.out.outputs})),
        mixed_(rows * row_size_),
        scores_(rows * scores_size_),
        scales_(rows),
        quantised_(rows * row_size_) {}

  // Only stores the rows' keys and values.
  void remember(const Layer& layer, const Row* rows, int64_t count, const Cache& cache, const float* states) {
    count_ = count;
    each_row([&](int64_t r) { normalise(r, states, layer.attention_norm); });
    multiply(layer.qkv, g_.heads * g_.head_dim / kPanel);
    each_row([&](int64_t r) { loops_.remember(product(r, layer.qkv), rows[r], layer, g_, cache, g_.heads); });
  }

  void finish(int64_t count, const float* states, float* out) {
    count_ = count;
    each_row([&](int64_t r) {
      loops_.rms_norm(states + r * g_.width, g_.final_norm, g_.width, g_.epsilon, out + r * g_.width);
    });
  }

  void run(const Layer& layer, const Row* rows, int64_t count, const Cache& cache, float* states) {
    count_ = count;
    each_row([&](int64_t r) { normalise(r, states, layer.attention_norm); });
    multiply(layer.qkv);
    each_row([&](int64_t r) { loops_.remember(product(r, layer.qkv), rows[r], layer, g_, cache, 0); });
    each_row([&](int64_t r) {
      float* mixed = mixed_.at(r * row_size_);
      loops_.attend(product(r, layer.qkv), rows[r], g_, cache, scores_.at(r * scores_size_), mixed);
      quantise(r, mixed, layer.out.inputs);
    });
    multiply(layer.out);
    each_row([&](int64_t r) {
      add(r, layer.out, states);
      normalise(r, states, layer.mlp_norm);
    });
    multiply(layer.gate_up);
    each_row([&](int64_t r) {
      float* gate = product(r, layer.gate_up);
      loops_.swiglu(gate, gate + g_.inner, g_.inner);
      quantise(r, gate, g_.inner);
    });
    multiply(layer.down);
    each_row([&](int64_t r) { add(r, layer.down, states); });
  }

 private:
  template <typename F>
  void each_row(F fn) const {
    parallel_for(ceil_div(count_, kRowsPerTask), threads_, [&](int64_t task) {
      for (int64_t r = task * kRowsPerTask; r < std::min(count_, (task + 1) * kRowsPerTask); ++r) fn(r);
    });
  }

  // One run of panels a thread: within a run, each panel fetches the next.
  void multiply(const Matrix& matrix, int64_t skipped = 0) const {
    const Activations x{quantised_.at(0), scales_.at(0), count_};
    const int64_t panels = matrix.outputs / kPanel - skipped, tasks = std::min<int64_t>(panels, threads_);
    parallel_for(tasks, threads_, [&](int64_t task) {
      loops_.multiply(x, matrix, skipped + panels * task / tasks, skipped + panels * (task + 1) / tasks,
                      products_.at(0));
    });
  }

  float* product(int64_t r, const Matrix& matrix) const { return products_.at(r * matrix.outputs); }

  void quantise(int64_t r, float* row, int64_t size) const {
    *scales_.at(r) = loops_.quantise(row, size, quantised_.at(r * size));
  }

  void normalise(int64_t r, const float* states, const float* weight) const {
    loops_.rms_norm(states + r * g_.width, weight, g_.width, g_.epsilon, mixed_.at(r * row_size_));
    quantise(r, mixed_.at(r * row_size_), g_.width);
  }

  void add(int64_t r, const Matrix& matrix, float* states) const {
    const float* update = product(r, matrix);
    for (int64_t i = 0; i < g_.width; ++i) states[r * g_.width + i] += update[i];
  }

  const DecoderLoops& loops_ = decoder_loops();
  const Geometry& g_;
  const int threads_;
  const int64_t row_size_, scores_size_;
  const Scratch<float> products_, mixed_, scores_, scales_;
  const Scratch<int8_t> quantised_;
  int64_t count_ = 0;
};

}  // namespace

const DecoderLoops& decoder_loops() {
#ifdef DUALCAST_X86
  if (active_isa() == Isa::avx512) return kAvx512Decoder;
  if (active_isa() == Isa::avx2) return kAvx2Decoder;
#elif defined(DUALCAST_ARM)
  if (active_isa() == Isa::neon) return kNeonDecoder;
#endif
  return kPortableDecoder;
}

void run_layers(const Layer* layers, int64_t depth, const Geometry& g, const Row* rows, int64_t count,
                Cache cache, const float* embeddings, const std::vector<int64_t>& wanted, float* out,
                int threads) {
  if (count == 0) return;
  int64_t longest = 0;
  for (int64_t r = 0; r < count; ++r) {
    longest = std::max<int64_t>(longest, rows[r].prefix_length + rows[r].own_length + 1);
  }
  // Rows attend only to earlier ones, so a long run can be cut anywhere.
  const int64_t most = ceil_div(ceil_div(count, ceil_div(count, kMostRows)), 8) * 8;
  const int64_t layer_size = g.kv_heads * cache.cells * g.head_dim;
  Pass pass(layers[0], g, most, longest, threads);
  const Scratch<float> states(count * g.width);
  std::vector<Row> kept;
  const auto in_runs = [&](int64_t total, auto fn) {
    for (int64_t first = 0; first < total; first += most) fn(first, std::min(most, total - first));
  };
  with_workers(threads, [&] {
    const float* source = embeddings;
    for (int64_t i = 0; i < depth; ++i, cache.keys += layer_size, cache.values += layer_size) {
      if (i == depth - 1 && static_cast<int64_t>(wanted.size()) < count) {
        in_runs(count, [&](int64_t first, int64_t size) {
          pass.remember(layers[i], rows + first, size, cache, source + first * g.width);
        });
        for (int64_t r : wanted) {
          std::memmove(states.at(kept.size() * g.width), source + r * g.width, g.width * sizeof(float));
          kept.push_back(rows[r]);
        }
        rows = kept.data();
        count = kept.size();
      } else if (i == 0) {
        std::copy_n(embeddings, count * g.width, states.at(0));
      }
      source = states.at(0);
      in_runs(count, [&](int64_t first, int64_t size) {
        pass.run(layers[i], rows + first, size, cache, states.at(first * g.width));
      });
    }
    pass.finish(count, source, out);
  });
}

void int8_product(const float* rows, int64_t count, const Matrix& matrix, float* out, int threads) {
  constexpr int64_t kRows = 64;
  const DecoderLoops& loops = decoder_loops();
  const int64_t size = matrix.inputs, tasks = ceil_div(count, kRows);
  const Scratch<float> copies(tasks * size), scales(count);
  const Scratch<int8_t> quantised(count * size);
  parallel_for(tasks, threads, [&](int64_t task) {
    const int64_t first = task * kRows, last = std::min(count, first + kRows);
    for (int64_t r = first; r < last; ++r) {
      std::copy_n(rows + r * size, size, copies.at(task * size));
      *scales.at(r) = loops.quantise(copies.at(task * size), size, quantised.at(r * size));
    }
    loops.multiply({quantised.at(first * size), scales.at(first), last - first}, matrix, 0,
                   matrix.outputs / kPanel, out + first * matrix.outputs);
  });
}

template <typename T>
void int8_pack(const T* rows, int64_t first, int64_t count, const Packing& target, int threads) {
  const DecoderLoops& loops = decoder_loops();
  const int64_t size = target.inputs;
  parallel_for(ceil_div(count, kPanel), threads, [&](int64_t task) {
    const Scratch<float> row(size);
    const Scratch<int8_t> rounded(size);
    for (int64_t r = task * kPanel; r < std::min(count, (task + 1) * kPanel); ++r) {
      const int64_t output = first + r;
      std::transform(rows + r * size, rows + (r + 1) * size, row.at(0), [](T value) { return widen(value); });
      target.scales[output] = loops.quantise_weights(row.at(0), size, rounded.at(0));
      target.sums[output] = std::accumulate(rounded.at(0), rounded.at(size), 0);
      int8_t* column = target.panels + output / kPanel * kPanel * size + output % kPanel * 4;
      for (int64_t i = 0; i < size; i += 4) std::memcpy(column + i * kPanel, rounded.at(i), 4);
    }
  });
}

template void int8_pack(const float*, int64_t, int64_t, const Packing&, int);
template void int8_pack(const Bfloat16*, int64_t, int64_t, const Packing&, int);

}  // namespace dualcast
