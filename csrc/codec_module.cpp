// The Python face of the tokenizer's operators. dualcast/ops/codec.py has checked the shapes.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <optional>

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

// Holds the arrays for as long as the fit writes to them.
struct BoundFit {
  std::array<Weights, 4> parts;  // The encoder, its gradients, the decoder and its gradients.
  std::array<Array<float>, 3> averages;
  Fit fit;
};

BoundFit new_fit(std::array<Weights, 4> parts, std::array<Array<float>, 3> averages, float commitment) {
  auto& [books, counts, sums] = averages;
  return {
      parts, averages,
      Fit({writable(parts[0]), writable(parts[1])}, {writable(parts[2]), writable(parts[3])},
          {books.mutable_data(), counts.mutable_data(), sums.mutable_data(), books.shape(1)}, commitment)};
}

std::optional<Array<float>> step(BoundFit& bound, const Array<float>& shapes, double learning_rate,
                                 float weight, int threads) {
  Array<float> latents({shapes.shape(0), bound.averages[0].shape(2)});
  bool finite;
  {
    const py::gil_scoped_release released;
    const BesideTorch beside;
    finite = bound.fit.step(shapes.data(), shapes.shape(0), learning_rate, weight, latents.mutable_data(),
                            threads);
  }
  return finite ? std::optional(latents) : std::nullopt;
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
  py::class_<BoundFit>(m, "Fit").def(py::init(&new_fit)).def("step", &step);
}

}  // namespace dualcast::codec
