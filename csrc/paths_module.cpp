// The Python face of the paths operator. dualcast/ops/paths.py checks the shapes.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "paths.h"

namespace py = pybind11;

namespace dualcast {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;
using Floats = Array<float>;
using TableArrays =
    std::tuple<Floats, Floats, Floats, Floats, Floats, Array<int32_t>, Floats, Floats, std::array<float, 2>>;
using Dynamics = std::tuple<Floats, Floats, std::array<float, 4>>;

paths::DecodingTables view(const TableArrays& tables) {
  const auto& [regimes, points, codebooks, up, down, order, first_bars, first_lifts, likeness] = tables;
  return {regimes.data(), points.data(),     codebooks.data(),   up.data(),          down.data(),
          order.data(),   first_bars.data(), first_lifts.data(), codebooks.shape(1), codebooks.shape(2),
          up.shape(0),    likeness[0],       likeness[1]};
}

paths::VolatilityFilter filter_of(const Dynamics& dynamics) {
  const auto& filter = std::get<2>(dynamics);
  return {filter[0], filter[1], filter[2], filter[3]};
}

const paths::Start* starts_of(const Dynamics& dynamics) {
  return reinterpret_cast<const paths::Start*>(std::get<1>(dynamics).data());
}

py::tuple draw(const TableArrays& tables, const std::array<Floats, 5>& given, const Dynamics& dynamics,
               const Floats& uniforms, int64_t count, int64_t steps, const Array<double>& levels,
               int threads) {
  const auto& [summaries, nodes, coarse, centres, fine] = given;
  const int64_t series = summaries.shape(0), patches = summaries.shape(1), level_count = levels.size();
  Array<uint16_t> tokens({series, patches, paths::kTypes, count});
  Floats first({series, count});
  Array<double> quantiles({series, steps, level_count}), rise({series, steps});
  const paths::Drawn drawn{tokens.mutable_data(), first.mutable_data(), quantiles.mutable_data(),
                           rise.mutable_data()};
  {
    const py::gil_scoped_release released;
    paths::draw(view(tables),
                {summaries.data(), nodes.data(), coarse.data(), centres.data(), fine.data(),
                 summaries.shape(2), coarse.shape(2)},
                filter_of(dynamics), starts_of(dynamics), std::get<0>(dynamics).data(),
                {uniforms.data(), levels.data(), series, patches, steps, count, level_count}, drawn, threads);
  }
  return py::make_tuple(tokens, first, quantiles, rise);
}

Floats decode(const TableArrays& tables, const Array<uint16_t>& tokens, const Dynamics& dynamics,
              int threads) {
  const int64_t series = tokens.shape(0), patches = tokens.shape(1), count = tokens.shape(3);
  Floats returns({series, patches * paths::kPatch, count});
  float* data = returns.mutable_data();
  {
    const py::gil_scoped_release released;
    paths::decode(view(tables), filter_of(dynamics), starts_of(dynamics), std::get<0>(dynamics).data(),
                  tokens.data(), series, patches, count, data, threads);
  }
  return returns;
}

Floats project(const Floats& inputs, const Floats& weight, const Floats& bias, int64_t columns,
               int64_t rectified, bool softmax, int threads) {
  const int64_t inner = weight.shape(1);
  if (inputs.ndim() < 1 || inputs.shape(inputs.ndim() - 1) != inner)
    throw py::value_error("the rows do not fit");
  std::vector<py::ssize_t> shape(inputs.shape(), inputs.shape() + inputs.ndim());
  shape.back() = columns;
  Floats out(shape);
  float* data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    paths::project(inputs.data(), inputs.size() / inner, inner, weight.data(), bias.data(), columns,
                   rectified, softmax, data, threads);
  }
  return out;
}

}  // namespace

void bind_paths(py::module_& m) {
  m.def("draw_paths", &draw);
  m.def("decode_paths", &decode);
  m.def("project", &project);
}

}  // namespace dualcast
