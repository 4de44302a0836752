// Loops over the series of a panel: flat columns, and runs of them between `starts` and `ends`.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "parallel.h"

namespace py = pybind11;

namespace dualcast {
namespace {

using Doubles = py::array_t<double, py::array::c_style>;
using Indices = py::array_t<int64_t, py::array::c_style>;

// Rows below which a second thread costs more than it saves.
constexpr int64_t kRowsPerTask = 1 << 15;

void check_runs(const Indices& starts, const Indices& ends, int64_t rows) {
  bool fits = starts.size() == ends.size();
  for (int64_t run = 0; fits && run < starts.size(); ++run) {
    fits = 0 <= starts.data()[run] && starts.data()[run] <= ends.data()[run] && ends.data()[run] <= rows;
  }
  if (!fits) throw py::value_error("a window lies outside its columns");
}

// Calls fn(run) for the runs between `bounds`, several to a task.
template <typename F>
void for_each_run(const int64_t* bounds, int64_t runs, int threads, F fn) {
  const int64_t tasks = std::min(bounds[runs] / kRowsPerTask + 1, runs);
  parallel_for(tasks, threads, [&](int64_t task) {
    for (int64_t run = runs * task / tasks; run < runs * (task + 1) / tasks; ++run) fn(run);
  });
}

// The first row of each sorted run that is not below its target.
Indices search_runs(const Indices& values, const Indices& starts, const Indices& ends, const Indices& targets) {
  check_runs(starts, ends, values.size());
  if (targets.size() != starts.size()) throw py::value_error("each run needs a target");
  Indices found(starts.size());
  const int64_t* column = values.data();
  for (int64_t run = 0; run < starts.size(); ++run) {
    const int64_t* first = std::lower_bound(column + starts.data()[run], column + ends.data()[run], targets.data()[run]);
    found.mutable_data()[run] = first - column;
  }
  return found;
}

// The runs end to end, [column, row], and their offsets.
std::pair<Doubles, Indices> gather_runs(const std::vector<Doubles>& columns, const Indices& starts,
                                        const Indices& ends, int threads) {
  for (const Doubles& column : columns) check_runs(starts, ends, column.size());
  const int64_t runs = columns.empty() ? 0 : starts.size(), *from = starts.data();
  Indices offsets(runs + 1);
  int64_t* bounds = offsets.mutable_data();
  bounds[0] = 0;
  for (int64_t run = 0; run < runs; ++run) bounds[run + 1] = bounds[run] + ends.data()[run] - from[run];
  Doubles gathered({static_cast<int64_t>(columns.size()), bounds[runs]});
  double* out = gathered.mutable_data();
  for_each_run(bounds, runs, threads, [&](int64_t run) {
    for (size_t at = 0; at < columns.size(); ++at) {
      std::copy_n(columns[at].data() + from[run], bounds[run + 1] - bounds[run],
                  out + at * bounds[runs] + bounds[run]);
    }
  });
  return {gathered, offsets};
}

// Each run's group of those with equal values and labels, and each group's first run.
std::pair<Indices, std::vector<int64_t>> group_runs(const Indices& values, const Indices& starts,
                                                    const Indices& ends, const std::vector<int64_t>& labels) {
  check_runs(starts, ends, values.size());
  if (static_cast<int64_t>(labels.size()) != starts.size()) throw py::value_error("each run needs a label");
  Indices groups(starts.size());
  std::vector<int64_t> leaders;
  std::unordered_map<uint64_t, std::vector<int64_t>> alike;
  for (int64_t run = 0; run < starts.size(); ++run) {
    const int64_t *own = values.data() + starts.data()[run], count = ends.data()[run] - starts.data()[run];
    uint64_t hash = count;
    for (int64_t at = count - 1; at >= 0; at -= count / 8 + 1) hash = hash * 0x9E3779B97F4A7C15u + own[at];
    std::vector<int64_t>& candidates = alike[hash];
    auto same = std::find_if(candidates.begin(), candidates.end(), [&](int64_t group) {
      const int64_t other = leaders[group], first = starts.data()[other];
      return labels[other] == labels[run] &&
             std::equal(own, own + count, values.data() + first, values.data() + ends.data()[other]);
    });
    if (same == candidates.end()) {
      same = candidates.insert(same, leaders.size());
      leaders.push_back(run);
    }
    groups.mutable_data()[run] = *same;
  }
  return {groups, leaders};
}

// The ids and offsets of a long table, whose ids are Arrow's large strings. Nothing unless the rows are in
// the order of their ids, with rising stamps and no missing close.
std::optional<std::pair<std::vector<std::string_view>, Indices>> series_runs(const Indices& text_offsets,
                                                                      const py::buffer& text,
                                                                      const Indices& stamps,
                                                                      const Doubles& close, int threads) {
  const py::buffer_info bytes = text.request();
  const int64_t rows = stamps.size(), *edges = text_offsets.data();
  if (close.size() != rows || text_offsets.size() != rows + 1 || edges[rows] > bytes.size) {
    throw py::value_error("the columns differ in length");
  }
  const char* letters = static_cast<const char*>(bytes.ptr);
  const auto id = [&](int64_t row) { return std::string_view(letters + edges[row], edges[row + 1] - edges[row]); };

  // Bisection finds where each run would end, and whole blocks of memory then show that it does.
  std::vector<int64_t> bounds{0};
  std::vector<std::string_view> ids;
  for (int64_t first = 0; first < rows; bounds.push_back(first)) {
    int64_t low = first, high = first + 1;
    while (high < rows && id(high) == id(first)) low = high, high += high - first;
    for (high = std::min(high, rows); high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (id(middle) == id(first) ? low : high) = middle;
    }
    if (id(first) <= (ids.empty() ? "" : ids.back())) return std::nullopt;
    ids.emplace_back(id(first));
    first = high;
  }
  std::vector<char> sound(ids.size());
  for_each_run(bounds.data(), ids.size(), threads, [&](int64_t run) {
    const int64_t first = bounds[run], stop = bounds[run + 1], width = id(first).size(), *ticks = stamps.data();
    const double* prices = close.data();
    // Signs and differences, where comparisons of 64 bits would keep these loops off the vector units.
    uint64_t uneven = 0, falls = 0;
    for (int64_t row = first; row < stop; ++row) uneven |= edges[row + 1] - edges[row] - width;
    for (int64_t row = first + 1; row < stop; ++row) falls |= uint64_t(ticks[row]) - uint64_t(ticks[row - 1]) - 1;
    double missing = 0;
    for (int64_t row = first; row < stop; ++row) missing = prices[row] != prices[row] ? 1 : missing;
    sound[run] = !uneven && !(falls >> 63) && !missing && ticks[first] != INT64_MIN && ticks[first] <= ticks[stop - 1] &&
                 !std::memcmp(letters + edges[first], letters + edges[first + 1], (stop - first - 1) * width);
  });
  if (std::count(sound.begin(), sound.end(), false)) return std::nullopt;
  return std::pair(ids, Indices(bounds.size(), bounds.data()));
}

}  // namespace

void bind_panel(py::module_& m) {
  m.def("search_runs", &search_runs);
  m.def("gather_runs", &gather_runs);
  m.def("group_runs", &group_runs);
  m.def("series_runs", &series_runs);
}

}  // namespace dualcast
