// What a series' own past and its events add to the prior scale of its bars. docs/seasonality.md has the
// method, and dualcast/features/seasonality.py the prior. Times are microseconds on the market's clock.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "parallel.h"

namespace py = pybind11;

namespace dualcast {
namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;
using Values = std::vector<double>;

constexpr int64_t kDay = 86'400'000'000;
enum Timing { kBeforeOpen, kAfterClose, kDuring, kUnknown };

template <typename T>
std::vector<T> column(py::handle owner, const char* name) {
  const auto values = owner.attr(name).cast<Array<T>>();
  return {values.data(), values.data() + values.size()};
}

#define FIELD(name) name = from.attr(#name).cast<decltype(name)>()

// The fields of SeasonalityConfig that act here.
struct Config {
  double clip, trust_smooth, trust_slot, trust_edge, evident, fewest_bars, earnings, other_event, trust_event,
      event_clip, recent_days, long_days, anchor, reversion_days;
  Values aftermath_days, aftermath_shares;

  explicit Config(py::handle from) {
    FIELD(clip), FIELD(trust_smooth), FIELD(trust_slot), FIELD(trust_edge), FIELD(evident),
        FIELD(fewest_bars);
    FIELD(earnings), FIELD(other_event), FIELD(trust_event), FIELD(event_clip), FIELD(recent_days);
    FIELD(long_days), FIELD(anchor), FIELD(reversion_days), FIELD(aftermath_days), FIELD(aftermath_shares);
  }

  double aftermath(double days) const {
    const Values &x = aftermath_days, &y = aftermath_shares;
    const size_t at = std::upper_bound(x.begin(), x.end(), days) - x.begin();
    if (at == 0 || at == x.size()) return at ? y.back() : y.front();
    return y[at - 1] + (y[at] - y[at - 1]) / (x[at] - x[at - 1]) * (days - x[at - 1]);
  }
};

// What the stamps alone say, as `_Prior` holds it. `scales` runs over the returns read and then the coming.
struct Prior {
  std::vector<int64_t> ends, slots;
  Values scales, apart, kernel;
  double per_day;
  int64_t cycle, opens, closes;

  explicit Prior(py::handle from)
      : ends(column<int64_t>(from, "ends")),
        slots(column<int64_t>(from, "slots")),
        scales(column<double>(from, "scales")),
        apart(column<double>(from, "apart")),
        kernel(column<double>(from, "kernel")) {
    FIELD(per_day), FIELD(cycle), FIELD(opens), FIELD(closes);
    const auto outside = [&](int64_t slot) { return slot < 0 || slot >= static_cast<int64_t>(apart.size()); };
    if (ends.size() != scales.size() + 1 ||
        (!slots.empty() && (slots.size() != scales.size() || cycle < 1)) ||
        std::any_of(slots.begin(), slots.end(), outside)) {
      throw py::value_error("the prior's arrays do not fit together");
    }
  }
};

// As `EventColumns` holds them.
struct Events {
  Array<int64_t> dates, timings, kinds, earnings, general, offsets;

  explicit Events(py::handle from) {
    FIELD(dates), FIELD(timings), FIELD(kinds), FIELD(earnings), FIELD(general), FIELD(offsets);
  }
};

// The returns that one series' events fall on. An event has one span of them, or two if its timing is
// unknown.
struct Hits {
  struct Span {
    int64_t event, first, stop;
    // Its share of the event's variance, and that of each of its returns.
    double weight, share;
  };
  // Each event's row, in the order of time.
  std::vector<int64_t> rows;
  std::vector<Span> spans;
};

Hits place(const Events& events, int64_t window, const Prior& prior) {
  Hits hits;
  const std::vector<int64_t>& ends = prior.ends;
  const int64_t *dates = events.dates.data(), bars = ends.size();
  for (int64_t row = events.offsets.data()[window]; row < events.offsets.data()[window + 1]; ++row) {
    if (dates[row] >= ends.front() - kDay && dates[row] < ends.back()) hits.rows.push_back(row);
  }
  std::stable_sort(hits.rows.begin(), hits.rows.end(),
                   [&](int64_t a, int64_t b) { return dates[a] < dates[b]; });
  const auto after = [&](int64_t time) {
    return std::upper_bound(ends.begin(), ends.end(), time) - ends.begin();
  };
  // How much of a report the series already has on the spans that stop at each bar.
  std::map<int64_t, double> reported;
  for (size_t event = 0; event < hits.rows.size(); ++event) {
    const int64_t midnight = dates[hits.rows[event]], timing = events.timings.data()[hits.rows[event]];
    const bool during = timing == kDuring;
    for (int late = timing == kAfterClose; late <= (timing == kAfterClose || timing == kUnknown); ++late) {
      const int64_t first = after(midnight + (late ? prior.closes : prior.opens * during));
      if (first == 0 || first == bars) continue;
      int64_t length = 1;
      double in_full = 1;
      if (prior.per_day > 1) {
        // A span runs to the close, or else through any extended hours to the next session's first bar.
        int64_t day = ends[first] - 1 - ((ends[first] - 1) % kDay + kDay) % kDay;
        day += kDay * (ends[first] - day > prior.closes);
        const int64_t stop = during ? midnight + prior.closes : day + prior.opens;
        length = std::max<int64_t>(after(stop) + !during - first, 1);
        in_full = stop > ends.back() ? std::max<double>(length, prior.per_day) : length;
      }
      double weight = timing == kUnknown ? 0.5 : 1;
      if (events.earnings.data()[hits.rows[event]] && !events.general.data()[hits.rows[event]]) {
        // A release after the close and its call the next morning are one report.
        double& so_far = reported[first + length];
        so_far += weight = std::min(weight, 1 - so_far);
        if (weight == 0) continue;
      }
      hits.spans.push_back(
          {int64_t(event), first - 1, std::min(first + length, bars) - 1, weight, weight / in_full});
    }
  }
  return hits;
}

// The sum of the values before each position.
template <typename F>
Values running(int64_t count, F value) {
  Values sums(count + 1);
  double sum = 0;
  for (int64_t at = 0; at < count; ++at) sums[at + 1] = sum += value(at);
  return sums;
}

// Absolute log returns. The series of 2 artanh is exact to rounding for ordinary moves, and is vectorised.
Values moves_of(const double* close, int64_t count) {
  Values moves(count);
  for (int64_t at = 0; at < count; ++at) {
    const double z = std::abs(close[at + 1] - close[at]) / (close[at + 1] + close[at]), s = z * z;
    moves[at] = z * (2 + s * (2. / 3 + s * (2. / 5 + s * (2. / 7 + s * (2. / 9 + s * (2. / 11))))));
  }
  for (int64_t at = 0; at < count; ++at) {
    if (!(moves[at] < 0.1)) moves[at] = std::abs(std::log(close[at + 1] / close[at]));
  }
  return moves;
}

// Multiplies the scales by how each return's slot has differed from the prior.
void add_profile(Values& scales, const Values& moves, const Prior& prior, const Hits& hits, const Config& c) {
  const int64_t count = moves.size(), slots = prior.apart.size(), cycle = std::min(prior.cycle, count);
  const int64_t* slot = prior.slots.data();
  Values sizes(count), used(count, 1), seen(slots), total(slots), limits(slots);
  for (int64_t at = 0; at < count; ++at) sizes[at] = moves[at] / scales[at];
  const Values sums = running(count, [&](int64_t at) { return sizes[at]; });
  for (const Hits::Span& span : hits.spans) {
    for (int64_t at = span.first; span.share > 0.25 && at < std::min(span.stop, count); ++at) used[at] = 0;
  }
  for (int64_t at = 0; at < count; ++at) {
    const int64_t first = std::clamp<int64_t>(at - cycle / 2, 0, count - cycle);
    const double local = sums[first + cycle] - sums[first];
    const bool counts = used[at] && local > 0;
    total[slot[at]] += sizes[at] = counts ? sizes[at] * cycle / local : 0;
    seen[slot[at]] += counts;
  }
  for (int pass = 0; pass < 2; ++pass) {  // A crash raises the mean that it is first clipped to.
    for (int64_t s = 0; s < slots; ++s)
      limits[s] = c.clip * (total[s] + c.trust_edge) / (seen[s] + c.trust_edge);
    std::fill(total.begin(), total.end(), 0);
    for (int64_t at = 0; at < count; ++at)
      total[slot[at]] += sizes[at] = std::min(sizes[at], limits[slot[at]]);
  }
  const double whole = std::accumulate(total.begin(), total.end(), 0.0);
  if (!(whole > 0)) return;
  const double unit = std::accumulate(seen.begin(), seen.end(), 0.0) / whole;

  Values own(slots);
  const int64_t reach = prior.kernel.size() / 2;
  double weights = 0, squares = 0;
  for (int64_t s = 0; s < slots; ++s) {
    double near_total = c.trust_smooth, near_seen = c.trust_smooth;
    for (int64_t other = std::max<int64_t>(s - reach, 0); other < std::min(s + reach + 1, slots); ++other) {
      const double weight = prior.apart[s] || prior.apart[other] ? 0 : prior.kernel[other - s + reach];
      near_total += weight * total[other] * unit, near_seen += weight * seen[other];
    }
    const double near = near_total / near_seen, difference = total[s] * unit - seen[s] * near;
    const double excess = std::max(std::abs(difference) - c.evident * near * std::sqrt(seen[s]), 0.0);
    const double shrunk = std::abs(difference) / (seen[s] + (prior.apart[s] ? c.trust_edge : c.trust_slot));
    own[s] =
        near + std::copysign(std::max(shrunk, seen[s] < c.fewest_bars ? 0 : excess / seen[s]), difference);
    weights += seen[s] * own[s], squares += seen[s] * own[s] * own[s];
  }
  // Weighted by size, so that slots in which nothing trades leave the others near 1.
  for (double& factor : own) factor *= weights / squares;
  for (size_t at = 0; at < scales.size(); ++at) scales[at] *= own[slot[at]];
}

// What each event adds to the variance of the bars that it falls on, from nothing but the returns before it.
Values event_variances(const Values& scales, const Values& moves, double per_day, const Events& events,
                       const Hits& hits, double unit, const Config& c) {
  struct Event {
    int64_t start = 0;
    double prior = 0, ordinary = 0, size = 0, seen = 0;
  };
  const int64_t count = moves.size(), number = hits.rows.size();
  const Values sums = running(count, [&](int64_t at) { return moves[at] / scales[at]; });
  std::vector<Event> all(number);
  auto span = hits.spans.begin();
  for (int64_t e = 0; e < number; ++e) {
    Event& event = all[e];
    if (span != hits.spans.end() && span->event == e) event.start = span->first;
    const int64_t known = std::min(event.start, count);
    const auto mean_move = [&](double days) {
      const int64_t bars = std::min<int64_t>(known, std::max(days * per_day, c.fewest_bars));
      return (sums[known] - sums[known - bars]) / std::max<int64_t>(bars, 1);
    };
    const double recent = mean_move(c.recent_days);
    double size = c.other_event;
    if (events.earnings.data()[hits.rows[e]]) {
      const double calm = recent > 0 ? std::clamp(mean_move(c.long_days) / recent, 1. / 3, 3.) : 1;
      size = c.earnings *
             std::pow(calm, c.anchor * std::exp((known - event.start) / (c.reversion_days * per_day)));
    }
    event.prior = std::max(size * size - 1, 0.0) * unit;

    double expected = 0, moved = 0, shares = 0;
    bool over = true;
    for (; span != hits.spans.end() && span->event == e; ++span) {
      for (int64_t at = span->first; at < span->stop; ++at) {
        const double usual = scales[at] * scales[at];
        expected += span->share * std::sqrt(usual + span->share * event.prior);
        event.ordinary += span->share * usual, shares += span->share * span->share;
        if (over &= at < count) moved += span->share * moves[at];
      }
    }
    event.ordinary /= std::max(shares, 1e-12);  // Now the variance of all its bars together.
    event.seen = over && known >= c.fewest_bars && recent * expected > 0;
    event.size = event.seen ? moved / (recent * expected) : 0;
  }

  // Each kind's earlier events pull its size towards their own.
  std::vector<int64_t> order(number);
  const auto kind = [&](int64_t e) { return events.kinds.data()[hits.rows[e]]; };
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return kind(a) < kind(b); });
  Values variances(number), starts, seen, raw, clipped;
  for (int64_t at = 0; at < number; ++at) {
    if (at == 0 || kind(order[at]) != kind(order[at - 1]))
      starts.clear(), seen = raw = clipped = {c.trust_event};
    const Event& event = all[order[at]];
    starts.push_back(std::max<double>(event.start, starts.empty() ? 0 : starts.back()));
    // Two rows for one announcement must not learn from each other.
    const double latest = starts.back() - std::max(per_day, 1.0);
    const int64_t earlier = std::lower_bound(starts.begin(), starts.end(), latest) - starts.begin();
    const double own = clipped[earlier] / seen[earlier], limit = c.event_clip * raw[earlier] / seen[earlier];
    variances[order[at]] = std::max(own * own * (event.ordinary + event.prior) - event.ordinary, 0.0);
    seen.push_back(seen.back() + event.seen), raw.push_back(raw.back() + event.size);
    clipped.push_back(clipped.back() + std::min(event.size, limit));
  }
  return variances;
}

// Raises the scales from `from` on, at each event and in its aftermath.
void add_events(Values& scales, int64_t from, const Values& moves, double per_day, const Events& events,
                const Hits& hits, const Config& c) {
  const int64_t count = scales.size(), lasts = c.aftermath_days.back() * per_day;
  const Values clock = running(count, [&](int64_t at) { return scales[at] * scales[at]; });
  const double day = per_day * (per_day > 1 ? clock.back() / count : 1), at_once = c.aftermath(1 / per_day);
  const Values excess = event_variances(scales, moves, per_day, events, hits, day * at_once, c);
  for (int64_t at = from; at < count; ++at) scales[at] *= scales[at];
  for (const Hits::Span& span : hits.spans) {
    for (int64_t at = std::max(span.first, from); at < span.stop; ++at)
      scales[at] += span.share * excess[span.event];
    const int64_t next = span.first + 1;
    const auto spent = [&](int64_t at) { return c.aftermath((clock[at] - clock[next]) / day + 1 / per_day); };
    for (int64_t at = std::max(next, from); at < std::min(next + lasts, count); ++at) {
      scales[at] += (spent(at + 1) - spent(at)) * span.weight * excess[span.event] / at_once;
    }
  }
  for (int64_t at = from; at < count; ++at) scales[at] = std::sqrt(scales[at]);
}

// The scales [window, past + horizon] of the windows `rows`, which share a prior over their last `count`
// returns, and whether an event falls on each of those returns.
std::pair<Array<double>, Array<bool>> seasonal_scales(const Array<double>& close, const Array<int64_t>& ends,
                                                      const Array<int64_t>& rows, py::handle given_prior,
                                                      py::handle given_events, py::handle config,
                                                      int64_t count, int64_t past, int64_t horizon,
                                                      int threads) {
  const Prior prior(given_prior);
  const Events events(given_events);
  const Config c(config);
  bool fits = count > 0 && past >= 0 && horizon >= 0 && count + horizon <= int64_t(prior.scales.size()) &&
              events.offsets.size() == ends.size() + 1 &&
              events.offsets.data()[ends.size()] <= events.dates.size();
  for (int64_t at = 0; fits && at < rows.size(); ++at) {
    const int64_t row = rows.data()[at];
    fits = 0 <= row && row < ends.size() && count < ends.data()[row] && ends.data()[row] <= close.size();
  }
  if (!fits) throw py::value_error("a window lies outside its columns");

  const int64_t width = past + horizon, from = std::max<int64_t>(count - past, 0), shift = past - count;
  Array<double> table({rows.size(), width});
  Array<bool> falls({rows.size(), width});
  double* all_scales = table.mutable_data();
  bool* all_falls = falls.mutable_data();
  const auto fill = [&](int64_t at) {
    const int64_t row = rows.data()[at];
    const Hits hits = place(events, row, prior);
    Values scales = prior.scales;
    if (!prior.slots.empty() || !hits.spans.empty()) {
      const Values moves = moves_of(close.data() + ends.data()[row] - count - 1, count);
      if (!prior.slots.empty()) add_profile(scales, moves, prior, hits, c);
      if (!hits.spans.empty()) add_events(scales, from, moves, prior.per_day, events, hits, c);
    }
    std::fill_n(all_scales + at * width, from + shift, 1);
    std::copy(scales.begin() + from, scales.begin() + count + horizon,
              all_scales + at * width + from + shift);
    std::fill_n(all_falls + at * width, width, false);
    for (const Hits::Span& span : hits.spans) {
      for (int64_t hit = std::max(span.first, from); hit < std::min(span.stop, count + horizon); ++hit) {
        all_falls[at * width + hit + shift] = true;
      }
    }
  };
  {
    const py::gil_scoped_release released;
    parallel_for(rows.size(), threads, fill);
  }
  return {table, falls};
}

}  // namespace

void bind_seasonality(py::module_& m) { m.def("seasonal_scales", &seasonal_scales); }

}  // namespace dualcast
