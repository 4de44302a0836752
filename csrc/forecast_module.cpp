// The Python face of the features and of the one-pass forecast. Their modules in dualcast/ make the tables,
// and whatever a caller's input decides is checked here.
#include "decoder_arguments.h"
#include "forecast.h"
#include "parallel.h"

namespace py = pybind11;

namespace dualcast::paths {
namespace {

template <typename T>
using Array = Decoder::Array<T>;
using Floats = Array<float>;
using Doubles = Array<double>;
using Column = std::optional<Doubles>;
using ColumnArrays = std::tuple<Doubles, Column, Column, Column, Column>;
using DenseArrays = std::tuple<Floats, Floats>;
using TableArrays = std::tuple<DenseArrays, DenseArrays, DenseArrays, DenseArrays, Floats, Floats, Floats,
                               Array<int8_t>, Array<int8_t>, Floats, Floats, Array<int32_t>>;
using EncoderArrays =
    std::tuple<DenseArrays, DenseArrays, DenseArrays, float, DenseArrays, Decoder::Arguments>;

void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(what);
}

const FilterSettings& view(const Doubles& settings) {
  require(settings.nbytes() == sizeof(FilterSettings), "the filter's settings are incomplete");
  return *reinterpret_cast<const FilterSettings*>(settings.data());
}

Dense view(const DenseArrays& layer) {
  const auto& [weight, bias] = layer;
  return {weight.data(), bias.data(), weight.shape(1)};
}

Tables view(const TableArrays& arrays) {
  const auto& [summary_units, group_units, summaries, groups, floor, given, regimes, classes, shapes,
               first_bars, edges, knots] = arrays;
  return {view(summary_units),
          view(group_units),
          view(summaries),
          view(groups),
          floor.data(),
          given.data(),
          reinterpret_cast<const Summary*>(regimes.data()),
          classes.data(),
          shapes.data(),
          first_bars.data(),
          edges.data(),
          knots.data(),
          regimes.shape(1),
          shapes.shape(1)};
}

// Each window has from `least` to `most` returns.
Columns view(const ColumnArrays& arrays, const Array<int64_t>& ends, const Array<int64_t>& counts,
             int64_t least, int64_t most) {
  const Doubles& close = std::get<0>(arrays);
  const auto data = [&](const Column& column) {
    require(!column || column->size() == close.size(), "the columns differ in length");
    return column ? column->data() : nullptr;
  };
  require(ends.size() == counts.size(), "each window needs an end and a count");
  for (int64_t s = 0; s < ends.size(); ++s) {
    const int64_t end = ends.data()[s], count = counts.data()[s];
    require(least <= count && count <= most && count < end && end <= close.size(),
            "a window is out of range");
  }
  const auto& [_, open, high, low, volume] = arrays;
  return {close.data(), data(open), data(high), data(low), data(volume)};
}

// Whether each window has returns, all between positive and finite closes.
bool are_prices(const Doubles& close, const Array<int64_t>& ends, const Array<int64_t>& counts) {
  for (int64_t s = 0; s < ends.size(); ++s) {
    const int64_t end = ends.at(s), count = counts.at(s);
    if (!(0 < count && count < end && end <= close.size())) return false;
    const double* last = close.data() + end;
    if (!std::all_of(last - count - 1, last, [](double x) { return x > 0 && x < INFINITY; })) return false;
  }
  return true;
}

// [3, window, most]: returns, ranges and volumes.
Doubles window_bars(const Doubles& settings, const ColumnArrays& arrays, const Array<int64_t>& ends,
                    const Array<int64_t>& counts, int64_t most) {
  const Columns columns = view(arrays, ends, counts, 0, most);
  const int64_t series = ends.size(), part = series * most;
  Doubles out({int64_t{3}, series, most});
  std::fill_n(out.mutable_data(), out.size(), 0.0);
  for (int64_t s = 0; s < series; ++s) {
    double* own = out.mutable_data() + s * most;
    feature_loops().bars(view(settings), columns, ends.at(s), counts.at(s), own, own + part, own + 2 * part);
  }
  return out;
}

// `bars` is [4, window, bar]: returns, scales, ranges and volumes.
py::tuple standardise(const Doubles& settings_array, const Doubles& bars, const Array<int64_t>& counts,
                      bool to_forecast, int threads) {
  const FilterSettings& settings = view(settings_array);
  const int64_t series = counts.size(), most = bars.shape(2), part = series * most, *count = counts.data();
  require(bars.size() == 4 * part && most % kPatch == 0 &&
              std::all_of(count, count + series,
                          [&](int64_t n) { return 0 < n && n <= most && n % kPatch == 0; }),
          "each window needs whole patches");
  Floats patches({int64_t{3}, series, most / kPatch, kPatch}), means({series, most / kPatch, kMeans});
  Floats starts({series, int64_t{sizeof(Start) / sizeof(float)}});
  Doubles scales(series);
  float *out = patches.mutable_data(), *out_means = means.mutable_data();
  auto* start = reinterpret_cast<Start*>(starts.mutable_data());
  double* scale = scales.mutable_data();
  std::fill_n(out, patches.size(), 0.f);
  std::fill_n(out_means, means.size(), 1.f);
  {
    const py::gil_scoped_release released;
    parallel_for(series, threads, [&](int64_t s) {
      const double* own = bars.data() + s * most;
      float* row = out + s * most;
      scale[s] = feature_loops().standardise(
          settings, {own, own + part, own + 2 * part, own + 3 * part, count[s]}, to_forecast,
          {row, row + part, row + 2 * part, out_means + s * most / kPatch * kMeans}, start[s]);
    });
  }
  return py::make_tuple(patches, means, scales, starts);
}

Floats describe(const Doubles& settings, Floats& patches, Floats& means) {
  const int64_t series = means.shape(0), each = means.shape(1), count = series * each, part = count * kPatch;
  require(patches.size() == 3 * part && means.size() == count * kMeans, "the patches do not fit their means");
  Floats features({series, each, kFeatures});
  float* data = patches.mutable_data();
  feature_loops().describe(view(settings), {data, data + part, data + 2 * part, means.mutable_data()}, count,
                           features.mutable_data(), kFeatures);
  return features;
}

// A question that fits the tables, and room for its answer.
struct Asked {
  Question question;
  Doubles quantiles, rise;

  Asked(const TableArrays& arrays, const Array<int16_t>& marks, int64_t paths, int64_t steps, int64_t ahead,
        const Doubles& levels, int64_t series)
      : question{marks.data(), levels.data(), steps, paths, levels.size(), ahead} {
    const Array<int32_t>& knots = std::get<11>(arrays);
    const int32_t* knot = std::lower_bound(knots.data(), knots.data() + knots.size(), steps);
    require(steps > 0 && knot < knots.data() + std::min<int64_t>(knots.size(), kPatch) && *knot == ahead,
            "the scales must reach the first knot that covers the steps");
    require(paths > 0 && marks.ndim() == 3 && marks.shape(0) * kPatch >= ahead && marks.shape(1) == kMarks &&
                marks.shape(2) == ceil_div(paths, kColumns) * kColumns,
            "the draws do not fit the paths");
    require(
        std::all_of(levels.data(), levels.data() + levels.size(), [](double x) { return 0 <= x && x <= 1; }),
        "levels must lie between 0 and 1");
    quantiles = Doubles({series, steps, question.level_count});
    rise = Doubles({series, steps});
  }
};

py::tuple simulate_paths(const TableArrays& arrays, const Floats& readouts, const Floats& scales,
                         const Floats& starts, const std::array<float, 4>& filter,
                         const Array<int16_t>& marks, int64_t paths, int64_t steps, const Doubles& levels,
                         const Array<int64_t>& chosen, int64_t kept, int threads) {
  const Tables tables = view(arrays);
  const int64_t series = scales.shape(0);
  require(readouts.size() == series * tables.summary_units.inputs &&
              starts.nbytes() == series * int64_t{sizeof(Start)},
          "the readouts and the dynamics must be those of the same series");
  Asked asked(arrays, marks, paths, steps, scales.shape(1), levels, series);
  for (int64_t at = 0; at < chosen.size(); ++at) {
    require((at ? chosen.at(at - 1) : 0) < chosen.at(at) && chosen.at(at) <= steps, "the steps must rise");
  }
  kept = std::clamp<int64_t>(kept, 0, paths);
  Floats ordered({series, int64_t{chosen.size()}, paths}), walks({series, steps, kept});
  const Outlook outlook{const_cast<float*>(readouts.data()), const_cast<float*>(scales.data()),
                        reinterpret_cast<Start*>(const_cast<float*>(starts.data()))};
  const Answer answer{asked.quantiles.mutable_data(),
                      asked.rise.mutable_data(),
                      ordered.mutable_data(),
                      walks.mutable_data(),
                      chosen.data(),
                      chosen.size(),
                      kept};
  {
    const py::gil_scoped_release released;
    simulate(tables, {filter[0], filter[1], filter[2], filter[3]}, outlook, series, asked.question, answer,
             threads);
  }
  return py::make_tuple(asked.quantiles, asked.rise, ordered, walks);
}

py::tuple forecast_windows(const Doubles& settings_array, const EncoderArrays& encoder_arrays,
                           const TableArrays& arrays, const ColumnArrays& columns, const Array<int64_t>& ends,
                           const Array<int64_t>& counts, const Doubles& table, const Array<int64_t>& rows,
                           int64_t past, const Array<int16_t>& marks, int64_t paths, int64_t steps,
                           const Doubles& levels, bool with_volatility, int threads) {
  const auto& [hidden, embedding, folded, rest, readout, layers] = encoder_arrays;
  const Decoder decoder(layers);
  const Encoder encoder{view(hidden),  view(embedding),       view(folded),    rest,
                        view(readout), decoder.layers.data(), decoder.geometry};
  const FilterSettings& settings = view(settings_array);
  const Tables tables = view(arrays);
  const int64_t series = ends.size(), ahead = table.shape(1) - past;
  const Windows windows{view(columns, ends, counts, kPatch, past),
                        ends.data(),
                        counts.data(),
                        table.data(),
                        rows.data(),
                        past,
                        series};
  require(past / kPatch < decoder.positions && rows.size() == series, "the scales do not fit the windows");
  for (int64_t s = 0; s < series; ++s) {
    require(counts.at(s) % kPatch == 0 && 0 <= rows.at(s) && rows.at(s) < table.shape(0),
            "a window is out of range");
  }
  Asked asked(arrays, marks, paths, steps, ahead, levels, series);
  Floats readouts({series, tables.summary_units.inputs}), scales({series, ahead});
  Floats starts({series, int64_t{sizeof(Start) / sizeof(float)}});
  const Outlook outlook{readouts.mutable_data(), scales.mutable_data(),
                        reinterpret_cast<Start*>(starts.mutable_data())};
  Answer answer{asked.quantiles.mutable_data(), asked.rise.mutable_data()};
  Column volatility;
  if (with_volatility) answer.volatility = volatility.emplace(std::vector{series, steps}).mutable_data();
  {
    const py::gil_scoped_release released;
    forecast(windows, settings, encoder, tables, asked.question, outlook, answer, threads);
  }
  return py::make_tuple(asked.quantiles, asked.rise, volatility, readouts, scales, starts);
}

}  // namespace
}  // namespace dualcast::paths

namespace dualcast {

void bind_forecast(py::module_& m) {
  m.def("are_prices", &paths::are_prices);
  m.def("window_bars", &paths::window_bars);
  m.def("standardise", &paths::standardise);
  m.def("patch_features", &paths::describe);
  m.def("simulate_paths", &paths::simulate_paths);
  m.def("forecast_windows", &paths::forecast_windows);
}

}  // namespace dualcast
