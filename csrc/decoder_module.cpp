// The Python face of the int8 decoder. dualcast/ops/decoder_int8.py packs the weights.
#include <numeric>

#include "decoder_arguments.h"

namespace py = pybind11;

namespace dualcast {
namespace {

template <typename T>
using Array = Decoder::Array<T>;

bool fits(const Row& row, int64_t cells, int64_t positions) {
  const int64_t prefix = row.prefix_length, own = row.own_length;
  return (row.prefix_start | prefix | row.own_start | own) >= 0 &&
         (row.prefix_start | row.own_start) % kKeyBlock == 0 && row.prefix_start + prefix <= cells &&
         row.own_start + own < cells && prefix + own < positions;
}

Array<float> decoder_layers(const Decoder::Arguments& arguments, const Array<float>& embeddings,
                            const Array<int32_t>& table, const std::optional<Array<int64_t>>& chosen,
                            Array<float>& cache, int threads) {
  const Decoder decoder(arguments);
  const Geometry& g = decoder.geometry;
  const int64_t count = table.shape(0), width = g.width, cells = cache.shape(3),
                depth = decoder.layers.size();
  const Row* rows = reinterpret_cast<const Row*>(table.data());
  std::vector<int64_t> wanted(chosen ? chosen->size() : count);
  chosen ? void(std::copy_n(chosen->data(), wanted.size(), wanted.begin()))
         : std::iota(wanted.begin(), wanted.end(), 0);
  if (table.size() != 4 * count || embeddings.size() != count * width || cells % kKeyBlock ||
      cache.size() != 2 * depth * g.kv_heads * cells * g.head_dim ||
      !std::all_of(rows, rows + count, [&](const Row& row) { return fits(row, cells, decoder.positions); }) ||
      std::adjacent_find(wanted.begin(), wanted.end(), std::greater_equal<>()) != wanted.end() ||
      (!wanted.empty() && (wanted.front() < 0 || wanted.back() >= count))) {
    throw py::value_error("the rows do not fit the cache");
  }
  const Cache halves{cache.mutable_data(), cache.mutable_data() + cache.size() / 2, cells};
  Array<float> out({static_cast<int64_t>(wanted.size()), width});
  float* data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    run_layers(decoder.layers.data(), depth, g, rows, count, halves, embeddings.data(), wanted, data,
               threads);
  }
  return out;
}

Array<float> product(const Array<float>& rows, const Decoder::Projection& projection, int threads) {
  const Matrix weights = Decoder::matrix(projection, 0);
  if (rows.ndim() != 2 || rows.shape(1) != weights.inputs) throw py::value_error("the rows do not fit");
  Array<float> out({rows.shape(0), static_cast<py::ssize_t>(weights.outputs)});
  float* data = out.mutable_data();
  {
    const py::gil_scoped_release released;
    int8_product(rows.data(), rows.shape(0), weights, data, threads);
  }
  return out;
}

template <typename T>
void pack(const Array<T>& rows, int64_t first, Array<int8_t>& panels, Array<float>& scales,
          Array<int32_t>& sums, int threads) {
  const int64_t count = rows.shape(0), inputs = rows.shape(1), outputs = scales.size();
  if (rows.ndim() != 2 || inputs % kRotation || outputs % kPanel || first < 0 || first + count > outputs ||
      sums.size() != outputs || panels.size() != outputs * inputs) {
    throw py::value_error("the weights do not fit their panels");
  }
  const Packing target{panels.mutable_data(), scales.mutable_data(), sums.mutable_data(), inputs};
  const py::gil_scoped_release released;
  int8_pack(rows.data(), first, count, target, threads);
}

}  // namespace

void bind_decoder(py::module_& m) {
  const auto in_place = py::arg().noconvert();
  m.def("decoder_layers", &decoder_layers, py::arg(), py::arg(), py::arg(), py::arg(), in_place, py::arg());
  m.def("int8_pack", &pack<float>, in_place, py::arg(), in_place, in_place, in_place, py::arg());
  m.def("int8_pack", &pack<Bfloat16>, in_place, py::arg(), in_place, in_place, in_place, py::arg());
  m.def("int8_product", &product);
}

}  // namespace dualcast
