// The Python face of the tokenizer's operators. dualcast/ops/codec.py has checked the shapes.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <optional>
#include <tuple>

#include "codec.h"

namespace py = pybind11;

namespace dualcast::codec {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;
using Weights = std::array<Array<float>, 4>;

Arrays<const float> view(const Weights& w) {
  return {w[0].data(), w[1].data(), w[2].data(), w[3].data(), w[0].shape(0), w[1].shape(0), w[0].shape(1)};
}

Arrays<float> writable(Weights& w) {
  return {w[0].mutable_data(), w[1].mutable_data(), w[2].mutable_data(), w[3].mutable_data(),
          w[0].shape(0),       w[1].shape(0),       w[0].shape(1)};
}

Weights shaped_like(const Weights& weights) {
  const auto like = [&](int i) {
    return Array<float>(std::vector(weights[i].shape(), weights[i].shape() + weights[i].ndim()));
  };
  return {like(0), like(1), like(2), like(3)};
}

Model model(const Weights& encoder, const Weights& decoder, const Array<float>& books) {
  return {view(encoder), view(decoder), {books.data(), books.shape(0), books.shape(1), books.shape(2)}};
}

// Runs encode or decode, and gives None for input that it refuses.
template <typename In, typename Out, bool (Codec::*kRun)(const In*, int64_t, Out*, int) const, int64_t kWidth>
std::optional<Array<Out>> convert(const Codec& codec, const Array<In>& rows, int threads) {
  Array<Out> out({static_cast<int64_t>(rows.shape(0)), kWidth});
  Out* data = out.mutable_data();
  bool done;
  {
    const py::gil_scoped_release released;
    done = (codec.*kRun)(rows.data(), rows.shape(0), data, threads);
  }
  return done ? std::optional(out) : std::nullopt;
}

// Latents, the encoder's and the decoder's gradients, counts and sums.
using Step = std::tuple<Array<float>, Weights, Weights, Array<float>, Array<float>>;

std::optional<Step> codec_step(const Array<float>& shapes, const Weights& encoder, const Weights& decoder,
                               const Array<float>& books, float commitment, int threads) {
  const Model weights = model(encoder, decoder, books);
  const int64_t rows = shapes.shape(0), size = weights.books.size, dim = weights.books.dim;
  Array<float> latents({rows, dim}), counts({kLevels, size}), sums({kLevels, size, dim});
  Weights to_encoder = shaped_like(encoder), to_decoder = shaped_like(decoder);
  bool finite;
  {
    const py::gil_scoped_release released;
    const BesideTorch beside;
    std::vector<int64_t> codes(rows * kLevels);
    with_workers(threads, [&] {
      finite = step(weights, shapes.data(), rows, commitment, latents.mutable_data(), codes.data(),
                    writable(to_encoder), writable(to_decoder), threads);
      if (!finite) return;
      codebook_stats(latents.data(), rows, weights.books, codes.data(), counts.mutable_data(),
                     sums.mutable_data(), threads);
    });
  }
  return finite ? std::optional(Step{latents, to_encoder, to_decoder, counts, sums}) : std::nullopt;
}

}  // namespace

void bind(py::module_& m) {
  py::class_<Codec>(m, "Codec")
      .def(py::init([](const Weights& encoder, const Weights& decoder, const Array<float>& books,
                       const Array<float>& points, const Array<double>& regimes, int64_t candidates,
                       double min_volatility, double max_drift, double volatility_weight) {
        return std::make_unique<Codec>(model(encoder, decoder, books), points.data(), regimes.data(),
                                       candidates, Scaling{min_volatility, max_drift, volatility_weight});
      }))
      .def("encode", &convert<double, int64_t, &Codec::encode, 1 + kLevels>)
      .def("decode", &convert<int64_t, double, &Codec::decode, kPatch>);
  m.def("codec_step", &codec_step);
}

}  // namespace dualcast::codec
