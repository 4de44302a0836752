// A one-pass model's whole native call, for windows of closes.
#include "forecast.h"

#include <deque>

#include "layers.h"

using namespace dualcast::paths;

// The arrays last as long as the program.
template <typename T>
const Array<T>& held(const std::string& name) {
  static std::deque<Array<T>> arrays;
  return arrays.emplace_back(name);
}

Dense dense(const std::string& name) {
  const Array<float>& weight = held<float>(name + ".0");
  return {weight.at(), held<float>(name + ".1").at(), weight.shape[1]};
}

int main() {
  const SavedLayers saved;
  const float rest = *held<double>("encoder.3").at();
  const Encoder encoder{dense("encoder.0"), dense("encoder.1"),  dense("encoder.2"), rest,
                        dense("encoder.4"), saved.layers.data(), saved.geometry};
  const Array<float> regimes("tables.6");
  const Array<int8_t> shapes("tables.8");
  const Tables tables{dense("tables.0"),
                      dense("tables.1"),
                      dense("tables.2"),
                      dense("tables.3"),
                      held<float>("tables.4").at(),
                      held<float>("tables.5").at(),
                      reinterpret_cast<const Summary*>(regimes.at()),
                      held<int8_t>("tables.7").at(),
                      shapes.at(),
                      held<float>("tables.9").at(),
                      held<float>("tables.10").at(),
                      held<int32_t>("tables.11").at(),
                      regimes.shape[1],
                      shapes.shape[1]};
  const Array<int64_t> ends("ends");
  const Array<double> scales("scales.0"), levels("levels");
  const Array<int16_t> marks("marks");
  const int64_t series = ends.shape[0], steps = marks.shape[0] * kPatch, count = levels.shape[0];
  const Windows windows{{held<double>("close").at()},
                        ends.at(),
                        held<int64_t>("counts").at(),
                        scales.at(),
                        held<int64_t>("scales.1").at(),
                        scales.shape[1] - steps,
                        series};
  std::vector<float> readouts(series * tables.summary_units.inputs), coming(series * steps);
  std::vector<Start> starts(series);
  std::vector<double> quantiles(series * steps * count), rise(series * steps);
  forecast(windows, *reinterpret_cast<const FilterSettings*>(held<double>("settings").at()), encoder, tables,
           {marks.at(), levels.at(), steps, marks.shape[2], count, steps},
           {readouts.data(), coming.data(), starts.data()}, {quantiles.data(), rise.data()}, 2);
  save("quantiles", quantiles);
}
