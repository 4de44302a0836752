// The int8 layers, and the packing of a matrix.
#include <numeric>

#include "layers.h"

using namespace dualcast;

int main() {
  const SavedLayers saved;
  const Geometry& g = saved.geometry;
  const Array<float> embeddings("embeddings");
  const Array<int32_t> rows("rows");
  const int64_t count = rows.shape[0], depth = saved.layers.size(), cells = *Array<int64_t>("cells").at();
  const int threads = *Array<int64_t>("threads").at();
  std::vector<float> keys(depth * g.kv_heads * cells * g.head_dim), values = keys, states(count * g.width);
  std::vector<int64_t> wanted(count);
  std::iota(wanted.begin(), wanted.end(), 0);
  run_layers(saved.layers.data(), depth, g, reinterpret_cast<const Row*>(rows.at()), count,
             {keys.data(), values.data(), cells}, embeddings.at(), wanted, states.data(), threads);
  save("states", states);

  const Array<Bfloat16> matrix("matrix");
  std::vector<int8_t> panels(matrix.values.size());
  std::vector<float> scales(matrix.shape[0]);
  std::vector<int32_t> sums(matrix.shape[0]);
  int8_pack(matrix.at(), 0, matrix.shape[0], {panels.data(), scales.data(), sums.data(), matrix.shape[1]},
            threads);
  save("panels", panels);
  const std::string name = isa_name();
  save("isa", std::vector<char>(name.begin(), name.end()));
}
