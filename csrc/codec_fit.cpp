// One step of fitting: both networks forward and backward, a few rows at a time so that all stays in L1.
#include <atomic>

#include "codec.h"

namespace dualcast::codec {
namespace {

constexpr int64_t kRows = 32;
constexpr int64_t kTaskRows =
    256;  // Fixed, so that gradients are summed in one order on any number of threads.

// A network with the transposes that carry a gradient back through it.
struct Reversible : Network {
  explicit Reversible(const Arrays<const float>& weights)
      : Network(weights),
        back_direct(direct.transposed()),
        back_up(up.transposed()),
        back_down(down.transposed()) {}

  Plane back_direct, back_up, back_down;
};

struct Gradients {
  explicit Gradients(const Arrays<float>& shape)
      : direct(shape.inputs, shape.outputs),
        up(shape.hidden, shape.inputs),
        bias(1, shape.hidden),
        down(shape.hidden, shape.outputs) {}

  // Adds those of the rows x, given that of their outputs, and leaves that of their hidden units.
  void add(const Reversible& network, const Plane& x, const Plane& hidden, const Plane& to_y,
           Plane& to_hidden) {
    const Loops& loops = active_loops();
    loops.multiply(plain(to_y), network.back_down, kZero, to_hidden);
    loops.relu_gradient(to_hidden, hidden, bias);
    loops.multiply(flipped(x), to_y, plain(direct), direct);
    loops.multiply(flipped(to_hidden), x, plain(up), up);
    loops.multiply(flipped(hidden), to_y, plain(down), down);
  }

  Plane direct, up, bias, down;
};

void add_up(const std::vector<Gradients>& parts, const Arrays<float>& out) {
  const auto add = [&](Plane Gradients::* member, float* sum, int64_t rows, int64_t columns) {
    std::fill_n(sum, rows * columns, 0.f);
    for (const Gradients& part : parts) {
      for (int64_t row = 0; row < rows; ++row) {
        const float* values = (part.*member)[row];
        for (int64_t column = 0; column < columns; ++column) sum[row * columns + column] += values[column];
      }
    }
  };
  add(&Gradients::direct, out.direct, out.inputs, out.outputs);
  add(&Gradients::up, out.up, out.hidden, out.inputs);
  add(&Gradients::bias, out.bias, 1, out.hidden);
  add(&Gradients::down, out.down, out.hidden, out.outputs);
}

// Writes the latents, the codes and the gradients. False if a latent is not finite.
bool differentiate(const Model& model, const float* shapes, int64_t rows, float commitment, float* latents,
                   int64_t* codes, const Arrays<float>& to_encoder, const Arrays<float>& to_decoder,
                   int threads) {
  const Loops& loops = active_loops();
  const Reversible encoder(model.encoder), decoder(model.decoder);
  const int64_t dim = model.books.dim, units = model.encoder.hidden, tasks = ceil_div(rows, kTaskRows);
  const auto end_of = [&](int64_t task) { return std::min(rows, (task + 1) * kTaskRows); };

  std::atomic<bool> finite{true};
  parallel_for(tasks, threads, [&](int64_t task) {
    Plane x(kRows, kPatch), hidden(kRows, units), latent(kRows, dim);
    for (int64_t first = task * kTaskRows; first < end_of(task); first += kRows) {
      const int64_t count = std::min(kRows, rows - first);
      x.read(shapes + first * kPatch, count, kPatch);
      encoder.apply(x, hidden, latent);
      latent.write(latents + first * dim, count, dim);
    }
    int bad = 0;
    for (int64_t i = task * kTaskRows * dim, end = end_of(task) * dim; i < end; ++i)
      bad |= !std::isfinite(latents[i]);
    if (bad) finite = false;
  });
  if (!finite) return false;
  rvq_encode(latents, rows, model.books, codes, threads);

  std::vector<Gradients> encoder_parts(tasks, Gradients(to_encoder)),
      decoder_parts(tasks, Gradients(to_decoder));
  parallel_for(tasks, threads, [&](int64_t task) {
    Plane x(kRows, kPatch), y(kRows, kPatch), hidden(kRows, units), to_hidden(kRows, units);
    Plane latent(kRows, dim), quantised(kRows, dim), to_latent(kRows, dim);
    float factors[kRows];
    for (int64_t first = task * kTaskRows; first < end_of(task); first += kRows) {
      const int64_t count = std::min(kRows, rows - first);
      x.read(shapes + first * kPatch, count, kPatch);
      latent.read(latents + first * dim, count, dim);
      for (int64_t row = 0; row < count; ++row) {
        add_codewords(model.books, codes + (first + row) * kLevels, quantised[row]);
      }
      std::fill(quantised[count], quantised[kRows], 0.f);
      decoder.apply(quantised, hidden, y);
      loops.renormalise(y, factors);
      std::fill(factors + count, factors + kRows, 0.f);  // Rows past the end get no gradient.
      loops.shape_gradient(y, factors, x, 1.f / (rows * kPatch));
      decoder_parts[task].add(decoder, quantised, hidden, y, to_hidden);

      loops.multiply(plain(to_hidden), decoder.back_up, kZero, to_latent);
      loops.multiply(plain(y), decoder.back_direct, plain(to_latent), to_latent);
      loops.latent_gradient(to_latent, latent, quantised, commitment / (rows * dim));
      encoder.widen(x, hidden);
      encoder_parts[task].add(encoder, x, hidden, to_latent, to_hidden);
    }
  });
  add_up(encoder_parts, to_encoder);
  add_up(decoder_parts, to_decoder);
  return true;
}

}  // namespace

Fit::Fit(const Part& encoder, const Part& decoder, const Averages& averages, float commitment)
    : encoder_(encoder),
      decoder_(decoder),
      averages_(averages),
      model_{encoder.weights.frozen(),
             decoder.weights.frozen(),
             {averages.codebooks, kLevels, averages.size, encoder.weights.outputs}},
      commitment_(commitment) {}

bool Fit::step(const float* shapes, int64_t rows, double learning_rate, float weight, float* latents,
               int threads) {
  std::vector<int64_t> codes(rows * kLevels);
  bool finite;
  with_workers(threads, [&] {
    finite = differentiate(model_, shapes, rows, commitment_, latents, codes.data(), encoder_.gradients,
                           decoder_.gradients, threads);
    if (finite) average(latents, rows, codes.data(), weight, threads);
  });
  if (finite) descend(learning_rate);
  return finite;
}

// Adam, with torch's defaults.
void Fit::descend(double learning_rate) {
  ++steps_;
  const float rate = learning_rate / (1 - std::pow(0.9, steps_)),
              root = std::sqrt(1 - std::pow(0.999, steps_));
  size_t at = 0;
  const auto move = [&](float* weights, const float* gradients, int64_t size) {
    means_.resize(std::max(means_.size(), at + size));
    squares_.resize(means_.size());
    for (int64_t i = 0; i < size; ++i, ++at) {
      means_[at] += 0.1f * (gradients[i] - means_[at]);
      squares_[at] += 0.001f * (gradients[i] * gradients[i] - squares_[at]);
      weights[i] -= rate * means_[at] / (std::sqrt(squares_[at]) / root + 1e-8f);
    }
  };
  for (const auto& [w, g] : {encoder_, decoder_}) {
    move(w.direct, g.direct, w.inputs * w.outputs);
    move(w.up, g.up, w.hidden * w.inputs);
    move(w.bias, g.bias, w.hidden);
    move(w.down, g.down, w.hidden * w.outputs);
  }
}

void Fit::average(const float* latents, int64_t rows, const int64_t* codes, float weight, int threads) {
  const int64_t size = averages_.size, dim = model_.books.dim;
  std::vector<float> counts(kLevels * size), sums(kLevels * size * dim);
  codebook_stats(latents, rows, model_.books, codes, counts.data(), sums.data(), threads);
  parallel_for(2 * kLevels, threads, [&](int64_t task) {
    for (int64_t code = task * size / 2; code < (task + 1) * size / 2; ++code) {
      const float count = averages_.counts[code] += weight * (counts[code] - averages_.counts[code]);
      float *sum = averages_.sums + code * dim, *word = averages_.codebooks + code * dim;
      for (int64_t d = 0; d < dim; ++d) sum[d] += weight * (sums[code * dim + d] - sum[d]);
      if (count <= 1e-12f) continue;
      for (int64_t d = 0; d < dim; ++d) word[d] = sum[d] / count;
    }
  });
}

}  // namespace dualcast::codec
