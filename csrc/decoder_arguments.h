// From an Int8Layers of dualcast/ops/decoder_int8.py to the arguments of run_layers.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <vector>

#include "decoder.h"

namespace dualcast {

// Make and destroy it with the GIL held. It keeps the arrays alive, and its fields may be read without.
class Decoder {
 public:
  template <typename T>
  using Array = pybind11::array_t<T, pybind11::array::c_style>;
  using Projection = std::tuple<Array<int8_t>, Array<float>, Array<int32_t>>;
  using Norm = std::optional<Array<float>>;
  using Arguments = std::tuple<Projection, Projection, Projection, Projection, Norm, Norm, Norm, Norm,
                               Array<float>, Array<float>, Array<float>, int64_t, float>;

  std::vector<Layer> layers;
  Geometry geometry;
  int64_t positions;  // The longest sequence that it can rotate.

  explicit Decoder(const Arguments& arguments) : held_(arguments) {
    const auto& [qkv, out, gate_up, down, attention_norm, mlp_norm, query_norm, key_norm, final_norm, cos,
                 sin, kv_heads, epsilon] = held_;
    for (int64_t i = 0; i < std::get<0>(qkv).shape(0); ++i) {
      const auto norm = [i](const Norm& all) { return all ? all->data(i) : nullptr; };
      layers.push_back({matrix(qkv, i), matrix(out, i), matrix(gate_up, i), matrix(down, i),
                        norm(attention_norm), norm(mlp_norm), norm(query_norm), norm(key_norm)});
    }
    const Layer& first = layers.at(0);
    const int64_t width = final_norm.size(), dim = cos.shape(1), heads = first.out.inputs / dim;
    positions = cos.shape(0);
    geometry = {width,   first.down.inputs, heads,      kv_heads,         dim,
                epsilon, cos.data(),        sin.data(), final_norm.data()};
    // A backbone's settings and its weights are separate files, and may disagree.
    const auto is = [](const Matrix& m, int64_t outputs, int64_t inputs) {
      return m.inputs == inputs && m.outputs >= outputs && m.outputs < outputs + kPanel;
    };
    const auto spans = [](const Norm& all, int64_t size) { return !all || all->shape(1) == size; };
    if (!(is(first.qkv, (heads + 2 * kv_heads) * dim, width) && is(first.out, width, heads * dim) &&
          is(first.gate_up, 2 * geometry.inner, width) && is(first.down, width, geometry.inner) &&
          spans(attention_norm, width) && spans(mlp_norm, width) && spans(query_norm, dim) &&
          spans(key_norm, dim) && dim % kRotation == 0 && kv_heads > 0 && heads % kv_heads == 0)) {
      throw pybind11::value_error("the layers' weights do not fit one another");
    }
  }

  static Matrix matrix(const Projection& projection, int64_t layer) {
    const auto& [panels, scales, sums] = projection;
    return {panels.data(layer), scales.data(layer), sums.data(layer), panels.shape(2) * 4, scales.shape(1)};
  }

 private:
  Arguments held_;
};

}  // namespace dualcast
