// The Python face of the int8 decoder. dualcast/ops/decoder_int8.py packs the weights.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <numeric>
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

bool fits(const Row& row, int64_t cells, int64_t positions) {
  const int64_t prefix = row.prefix_length, own = row.own_length;
  return (row.prefix_start | prefix | row.own_start | own) >= 0 &&
         (row.prefix_start | row.own_start) % kKeyBlock == 0 && row.prefix_start + prefix <= cells &&
         row.own_start + own < cells && prefix + own < positions;
}

Array<float> decoder_layers(const Array<float>& embeddings, const Array<int32_t>& table,
                            const std::optional<Array<int64_t>>& chosen, Array<float>& keys,
                            Array<float>& values, const std::array<Projection, 4>& projections,
                            const std::array<Norm, 4>& norms, const Array<float>& final_norm,
                            const Array<float>& cos, const Array<float>& sin, float epsilon, int threads) {
  const int64_t count = table.shape(0), width = final_norm.size(), cells = keys.shape(2);
  const Row* rows = reinterpret_cast<const Row*>(table.data());
  std::vector<int64_t> wanted(chosen ? chosen->size() : count);
  chosen ? void(std::copy_n(chosen->data(), wanted.size(), wanted.begin()))
         : std::iota(wanted.begin(), wanted.end(), 0);
  if (table.size() != 4 * count || embeddings.size() != count * width || cells % kKeyBlock ||
      !std::all_of(rows, rows + count, [&](const Row& row) { return fits(row, cells, cos.shape(0)); }) ||
      std::adjacent_find(wanted.begin(), wanted.end(), std::greater_equal<>()) != wanted.end() ||
      (!wanted.empty() && (wanted.front() < 0 || wanted.back() >= count))) {
    throw py::value_error("the rows do not fit the cache");
  }
  std::vector<Layer> layers;
  for (int64_t i = 0; i < keys.shape(0); ++i) {
    const auto norm = [&](int which) { return norms[which] ? norms[which]->data(i) : nullptr; };
    layers.push_back({matrix(projections[0], i), matrix(projections[1], i), matrix(projections[2], i),
                      matrix(projections[3], i), norm(0), norm(1), norm(2), norm(3)});
  }
  const int64_t dim = keys.shape(3), heads = layers[0].out.inputs / dim;
  const Geometry g{width,      layers[0].down.inputs, heads, keys.shape(1), dim, epsilon, cos.data(),
                   sin.data(), final_norm.data()};
  const Cache cache{keys.mutable_data(), values.mutable_data(), keys.shape(2)};
  Array<float> out({static_cast<int64_t>(wanted.size()), width});
  float* data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    run_layers(layers.data(), layers.size(), g, rows, count, cache, embeddings.data(), wanted, data, threads);
  }
  return out;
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
  m.def("decoder_layers", &decoder_layers, py::arg("embeddings"), py::arg("rows"), py::arg("wanted"),
        py::arg("keys").noconvert(), py::arg("values").noconvert(), py::arg("projections"), py::arg("norms"),
        py::arg("final_norm"), py::arg("cos"), py::arg("sin"), py::arg("epsilon"), py::arg("threads"));
  m.def("int8_product", &product);
}

}  // namespace dualcast
