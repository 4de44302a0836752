// The Python face of the int8 decoder. dualcast/ops/decoder_int8.py packs the weights and checks the rows.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>
#include <tuple>
#include <vector>

#include "decoder.h"

namespace py = pybind11;

namespace dualcast {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

// Panels, scales and sums of one projection, for all layers.
using Projection = std::tuple<Array<int8_t>, Array<float>, Array<int32_t>>;
using Norm = std::optional<Array<float>>;

Matrix matrix(const Projection& projection, int64_t layer) {
  const auto& [panels, scales, sums] = projection;
  return {panels.data(layer), scales.data(layer), sums.data(layer), panels.shape(2) * 4, scales.shape(1)};
}

void decoder_layers(Array<float>& states, const Array<int32_t>& rows, Array<float>& keys,
                    Array<float>& values, const std::array<Projection, 4>& projections,
                    const std::array<Norm, 4>& norms, const Array<float>& cos, const Array<float>& sin,
                    float epsilon, int threads) {
  std::vector<Layer> layers;
  for (int64_t i = 0; i < keys.shape(0); ++i) {
    const auto norm = [&](int which) { return norms[which] ? norms[which]->data(i) : nullptr; };
    layers.push_back({matrix(projections[0], i), matrix(projections[1], i), matrix(projections[2], i),
                      matrix(projections[3], i), norm(0), norm(1), norm(2), norm(3)});
  }
  const int64_t dim = keys.shape(3), heads = layers[0].out.inputs / dim;
  const Geometry g{states.shape(1), layers[0].down.inputs, heads, keys.shape(1), dim, epsilon, cos.data(),
                   sin.data()};
  const Cache cache{keys.mutable_data(), values.mutable_data(), keys.shape(2)};
  float* data = states.mutable_data();
  const py::gil_scoped_release released;
  run_layers(layers.data(), layers.size(), g, reinterpret_cast<const Row*>(rows.data()), rows.shape(0), cache,
             data, threads);
}

Array<float> product(const Array<float>& rows, const Projection& projection, int threads) {
  const Matrix weights = matrix(projection, 0);
  if (rows.ndim() != 2 || rows.shape(1) != weights.inputs) throw py::value_error("the rows do not fit");
  Array<float> out({rows.shape(0), static_cast<py::ssize_t>(weights.outputs)});
  float* data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    int8_product(rows.data(), rows.shape(0), weights, data, threads);
  }
  return out;
}

}  // namespace

void bind_decoder(py::module_& m) {
  m.def("decoder_layers", &decoder_layers, py::arg("states").noconvert(), py::arg("rows"),
        py::arg("keys").noconvert(), py::arg("values").noconvert(), py::arg("projections"), py::arg("norms"),
        py::arg("cos"), py::arg("sin"), py::arg("epsilon"), py::arg("threads"));
  m.def("int8_product", &product);
}

}  // namespace dualcast
