// The Int8Layers that the fixture `arm` was given as `layers`.
#pragma once

#include "arrays.h"
#include "decoder.h"

struct SavedLayers {
  struct Projection {
    Array<int8_t> panels;
    Array<float> scales;
    Array<int32_t> sums;

    Projection(const std::string& name) : panels(name + ".0"), scales(name + ".1"), sums(name + ".2") {}
    dualcast::Matrix at(int64_t i) const {
      return {panels.at(i), scales.at(i), sums.at(i), 4 * panels.shape[2], scales.shape[1]};
    }
  };

  const Projection qkv{"layers.qkv"}, out{"layers.out"}, gate_up{"layers.gate_up"}, down{"layers.down"};
  const Array<float> attention_norm{"layers.attention_norm"}, mlp_norm{"layers.mlp_norm"},
      query_norm{"layers.query_norm"}, key_norm{"layers.key_norm"}, final_norm{"layers.final_norm"},
      cos{"layers.cos"}, sin{"layers.sin"};
  std::vector<dualcast::Layer> layers;
  dualcast::Geometry geometry;

  SavedLayers() {
    for (int64_t i = 0; i < mlp_norm.shape[0]; ++i) {
      layers.push_back({qkv.at(i), out.at(i), gate_up.at(i), down.at(i), attention_norm.at(i), mlp_norm.at(i),
                        query_norm.at(i), key_norm.at(i)});
    }
    const int64_t dim = cos.shape[1], kv_heads = *Array<int64_t>("layers.kv_heads").at();
    const float epsilon = *Array<double>("layers.epsilon").at();
    geometry = {final_norm.shape[0],
                down.at(0).inputs,
                out.at(0).inputs / dim,
                kv_heads,
                dim,
                epsilon,
                cos.at(),
                sin.at(),
                final_norm.at()};
  }
};
