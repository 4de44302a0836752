// Loops over the series of a panel: flat columns, and runs of them between `starts` and `ends`.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cfloat>
#include <cstring>
#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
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
constexpr uint64_t kDay = 86'400'000'000;
// In microseconds. A missing stamp lies before it, even one that was in nanoseconds.
constexpr int64_t kEarliest = -9'000'000'000'000'000;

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
Indices search_runs(const Indices& values, const Indices& starts, const Indices& ends,
                    const Indices& targets) {
  check_runs(starts, ends, values.size());
  if (targets.size() != starts.size()) throw py::value_error("each run needs a target");
  Indices found(starts.size());
  const int64_t* column = values.data();
  for (int64_t run = 0; run < starts.size(); ++run) {
    const int64_t* first =
        std::lower_bound(column + starts.data()[run], column + ends.data()[run], targets.data()[run]);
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

// The runs of a column of Arrow's large strings: their texts and offsets. Nothing if a text is empty or
// recurs.
std::optional<std::pair<std::vector<std::string_view>, Indices>> text_runs(const Indices& text_offsets,
                                                                           const py::buffer& text) {
  const py::buffer_info bytes = text.request();
  const int64_t rows = text_offsets.size() - 1, *edges = text_offsets.data();
  if (rows < 0 || edges[rows] > bytes.size) throw py::value_error("the offsets lie outside the text");
  const char* letters = static_cast<const char*>(bytes.ptr);
  const auto id = [&](int64_t row) {
    return std::string_view(letters + edges[row], edges[row + 1] - edges[row]);
  };

  std::vector<int64_t> bounds{0};
  std::vector<std::string_view> ids;
  std::unordered_set<std::string_view> seen;
  for (int64_t first = 0; first < rows; bounds.push_back(first)) {
    // Bisection finds where the run would end, and whole blocks of memory then show that it does.
    const std::string_view own = ids.emplace_back(id(first));
    int64_t low = first, high = first + 1, uneven = 0;
    while (high < rows && id(high) == own) low = high, high += high - first;
    for (high = std::min(high, rows); high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (id(middle) == own ? low : high) = middle;
    }
    for (int64_t row = first; row < high; ++row) uneven |= edges[row + 1] - edges[row] - own.size();
    if (uneven || own.empty() || !seen.insert(own).second ||
        std::memcmp(own.data(), own.data() + own.size(), (high - first - 1) * own.size())) {
      return std::nullopt;
    }
    first = high;
  }
  return std::pair(ids, Indices(bounds.size(), bounds.data()));
}

// Whether all lie from `least` up and are finite, or else are NaN where that is `allowed`. Signs of
// differences of their bits decide most columns, since comparisons would keep the loop off the vector units.
bool within(const double* values, int64_t count, double least, bool allowed) {
  const auto bits = [](double value) {
    uint64_t word;
    return std::memcpy(&word, &value, 8), word;
  };
  uint64_t outside = 0;
  for (int64_t at = 0; at < count; ++at)
    outside |= (bits(values[at]) - bits(least)) | (bits(DBL_MAX) - bits(values[at]));
  const auto fits = [&](double value) { return (least <= value && value <= DBL_MAX) || value != value; };
  return !(outside >> 63) || (allowed && std::all_of(values, values + count, fits));
}

// Whether a reader would leave these series as they are: stamps that rise, with no stray date at either end
// and no live row after weeks or months, and numbers that are possible.
bool runs_are_sound(const Indices& offsets, const Indices& stamps, const Doubles& close,
                    const std::vector<Doubles>& ranges, const std::optional<Doubles>& volume, int threads) {
  const int64_t runs = offsets.size() - 1, *bounds = offsets.data(), rows = stamps.size();
  bool fits = runs > 0 && !bounds[0] && bounds[runs] == rows && close.size() == rows &&
              (!volume || volume->size() == rows) &&
              std::adjacent_find(bounds, bounds + runs + 1, std::greater_equal()) == bounds + runs + 1;
  for (const Doubles& column : ranges) fits &= column.size() == rows;
  if (!fits) throw py::value_error("the columns differ in length");
  std::vector<char> sound(runs);
  for_each_run(bounds, runs, threads, [&](int64_t run) {
    const int64_t first = bounds[run], count = bounds[run + 1] - first, *ticks = stamps.data() + first;
    const auto gap = [&](int64_t at) { return uint64_t(ticks[at]) - uint64_t(ticks[at - 1]); };
    uint64_t falls = 0;
    for (int64_t at = 1; at < count; ++at) falls |= gap(at) - 1;
    bool good = !(falls >> 63) && kEarliest < ticks[0] && ticks[0] <= ticks[count - 1];
    good &= count < 4 || (std::max(gap(1), gap(count - 1)) < 300 * kDay &&
                          std::min(gap(count - 2), gap(count - 3)) < 6 * kDay);
    good &= within(close.data() + first, count, DBL_MIN, false);
    for (const Doubles& column : ranges) good &= within(column.data() + first, count, DBL_MIN, true);
    sound[run] = good && (!volume || within(volume->data() + first, count, 0, true));
  });
  return !std::count(sound.begin(), sound.end(), false);
}

}  // namespace

void bind_panel(py::module_& m) {
  m.def("search_runs", &search_runs);
  m.def("gather_runs", &gather_runs);
  m.def("group_runs", &group_runs);
  m.def("text_runs", &text_runs);
  m.def("runs_are_sound", &runs_are_sound);
}

}  // namespace dualcast
