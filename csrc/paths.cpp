#include "paths.h"

#include <vector>

#include "parallel.h"
#include "simd.h"

namespace dualcast::paths {
namespace {

constexpr float kNegligible = 1e-7f;

// One series' paths, a patch at a time.
class Walk {
 public:
  Walk(const DecodingTables& tables, const VolatilityFilter& filter, const Start& start, int64_t paths)
      : padded(ceil_div(paths, kColumns) * kColumns), tables_(tables), filter_(filter), start_(start) {
    thread_local Buffer<Walkers> walkers;
    thread_local Buffer<float> scratch;
    thread_local Buffer<uint16_t> patch_tokens;
    walkers_ = walkers.hold(padded / kColumns);
    tile_ = scratch.hold((kPatch + tables.latent + 1 + tables.hidden) * kColumns);
    tokens = patch_tokens.hold(kTypes * padded);
    std::fill_n(tokens, kTypes * padded, 0);
    for (Walkers* w = walkers_; w < walkers_ + padded / kColumns; ++w) w->begin(start);
  }

  // Decodes `tokens`, and calls take(first, tile [kPatch, kColumns]) for the paths from each `first` on.
  template <typename F>
  void step(const float* scales, F take) {
    for (int64_t first = 0; first < padded; first += kColumns) {
      loops().decode(tables_, filter_, start_, scales, tokens + first, padded, walkers_[first / kColumns],
                     tile_ + kPatch * kColumns, tile_);
      take(first, tile_);
    }
  }

  const int64_t padded;
  uint16_t* tokens;  // [kTypes, padded]

 private:
  const DecodingTables& tables_;
  const VolatilityFilter& filter_;
  const Start& start_;
  Walkers* walkers_;
  float* tile_;
};

// One series' draws, a patch at a time.
class Lottery {
 public:
  Lottery(const DecodingTables& tables, const Distributions& own, int64_t count)
      : a_(tables), own_(own), count_(count), trail_(2 * own.sources) {
    thread_local Buffer<int32_t> integers;
    thread_local Buffer<float> floats;
    offsets_ = integers.hold(2 * count + std::max(own.sources, own.classes) * a_.codes);
    ranks_ = offsets_ + count;
    cumulative_ = ranks_ + count;
    likeness_ = floats.hold(4 * count);
    places_ = likeness_ + 2 * count;
    std::fill_n(likeness_, 2 * count, 0.f);
  }

  // `uniforms` and `tokens` are [kTypes, count].
  void draw(int64_t patch, const float* uniforms, uint16_t* tokens) {
    const int64_t codes = a_.codes, sources = patch == 0 ? 1 : own_.sources;
    loops().nearest(likeness_, count_, trail_.data(), sources, codes, offsets_);
    pick(0, own_.summaries + patch * own_.sources * codes, sources, uniforms, tokens);
    for (int64_t i = 0; i < count_; ++i) {
      places_[i] = a_.points[2 * tokens[i]];
      places_[count_ + i] = a_.points[2 * tokens[i] + 1];
    }
    for (int64_t i = 0; i < count_; ++i)
      likeness_[i] = a_.memory * likeness_[i] + a_.drift_likeness * places_[i];
    for (int64_t i = count_; i < 2 * count_; ++i) likeness_[i] = a_.memory * likeness_[i] + places_[i];
    for (int64_t i = 0; i < 2 * own_.sources; ++i) {
      trail_[i] =
          a_.memory * trail_[i] + (i % 2 ? 1 : a_.drift_likeness) * own_.nodes[2 * patch * own_.sources + i];
    }
    loops().nearest(places_, count_, own_.centres + 2 * patch * own_.classes, own_.classes, codes, offsets_);
    pick(1, own_.coarse + patch * own_.classes * codes, own_.classes, uniforms, tokens);
    std::fill_n(offsets_, count_, 0);
    for (int type : {2, 3}) pick(type, own_.fine + (2 * patch + type - 2) * codes, 1, uniforms, tokens);
  }

 private:
  void pick(int type, const float* probabilities, int64_t rows, const float* uniforms, uint16_t* tokens) {
    const int64_t codes = a_.codes;
    const int32_t* order = a_.order + type * codes;
    for (int64_t row = 0; row < rows; ++row) {
      loops().accumulate(probabilities + row * codes, order, codes, cumulative_ + row * codes);
    }
    loops().search(cumulative_, codes, offsets_, uniforms + type * count_, count_, ranks_);
    for (int64_t i = 0; i < count_; ++i) tokens[type * count_ + i] = order[ranks_[i]];
  }

  const DecodingTables& a_;
  const Distributions& own_;
  const int64_t count_;
  std::vector<float> trail_;
  int32_t *offsets_, *ranks_, *cumulative_;
  float *likeness_, *places_;
};

// The first return at the middle of each of `count` equal strata, summed over the tokens and not drawn.
void first_returns(const DecodingTables& a, const Distributions& own, const VolatilityFilter& filter,
                   const Start& start, float scale, int64_t count, float* out) {
  const int64_t padded = ceil_div(a.codes, kColumns) * kColumns;
  std::vector<float> shares(own.classes * kShapeBins), places(2 * padded);
  std::vector<int32_t> classes(padded);
  loops().product(own.coarse, own.classes, a.codes, a.first_bars, nullptr, kShapeBins, shares.data());
  double lift = 0, mean_volatility = 0;
  for (int64_t k = 0; k < a.codes; ++k) {
    lift += own.fine[k] * a.first_lifts[k] + own.fine[a.codes + k] * a.first_lifts[a.codes + k];
    mean_volatility += own.summaries[k] * a.regimes[2 * k + 1];
    places[k] = a.points[2 * k];
    places[padded + k] = a.points[2 * k + 1];
  }
  loops().nearest(places.data(), padded, own.centres, own.classes, kShapeBins, classes.data());
  const float width = 2 * mean_volatility;
  const float factor = std::sqrt(1 - filter.share + filter.share * start.fast / start.slow);
  float bins[kReturnBins] = {};
  for (int64_t k = 0; k < a.codes; ++k) {
    if (own.summaries[k] < kNegligible) continue;
    const float kept =
        std::min(start.ceiling / (factor * std::hypot(a.regimes[2 * k], a.regimes[2 * k + 1])), 1.f);
    const float volatility = kept * a.regimes[2 * k + 1], drift = kept * a.regimes[2 * k] + volatility * lift;
    loops().scatter(drift, volatility, width, own.summaries[k], shares.data() + classes[k], bins);
  }

  double total = 0, below = 0;
  for (float share : bins) total += share;
  const double centre = start.drift + start.persistence * start.deviation, stratum = total / count;
  const double size = width * scale * factor;
  for (int64_t i = 0, bin = 0; i < count; ++i) {
    const double mark = (i + 0.5) * stratum;
    while (bin + 1 < kReturnBins && below + bins[bin] <= mark) below += bins[bin++];
    const double place = (bin + (mark - below) / bins[bin]) / (kReturnBins / 2) - 1;
    out[i] = centre + size * place / (1 - std::fabs(place));
  }
}

// From `count` sorted values that lie `gap` apart.
void summarise(const float* values, int64_t gap, const Request& request, double* quantiles, double* rise) {
  const int64_t count = request.paths;
  for (int64_t level = 0; level < request.level_count; ++level) {
    const double rank = std::clamp(request.levels[level] * count - 0.5, 0.0, count - 1.0);
    const auto below = static_cast<int64_t>(rank);
    const double low = values[below * gap], high = values[std::min(below + 1, count - 1) * gap];
    quantiles[level] = low + (rank - below) * (high - low);
  }
  int64_t falls = 0;
  for (int64_t end = count; falls < end;) {
    const int64_t middle = (falls + end) / 2;
    values[middle * gap] > 0 ? end = middle : falls = middle + 1;
  }
  *rise = static_cast<double>(count - falls) / count;
}

}  // namespace

const Loops& loops() {
#ifdef DUALCAST_X86
  if (active_isa() == Isa::avx512) return kAvx512;
  if (active_isa() == Isa::avx2) return kAvx2;
#endif
  return kPortable;
}

void draw(const DecodingTables& tables, const Distributions& all, const VolatilityFilter& filter,
          const Start* starts, const float* scales, const Request& request, const Drawn& drawn, int threads) {
  const int64_t patches = request.patches, paths = request.paths, lanes = loops().lanes;
  int64_t sorted = kColumns;
  while (sorted < paths) sorted *= 2;
  parallel_for(request.series, threads, [&](int64_t s) {
    const int64_t sources = s * patches * all.sources, classes = s * patches * all.classes;
    const Distributions own{all.summaries + sources * tables.codes,
                            all.nodes + 2 * sources,
                            all.coarse + classes * tables.codes,
                            all.centres + 2 * classes,
                            all.fine + 2 * s * patches * tables.codes,
                            all.sources,
                            all.classes};
    const float* own_scales = scales + s * patches * kPatch;
    thread_local Buffer<float> buffer;
    float *values = buffer.hold(sorted * kPatch), *first_step = drawn.first + s * paths;
    first_returns(tables, own, filter, starts[s], own_scales[0], paths, first_step);
    Walk walk(tables, filter, starts[s], paths);
    Lottery lottery(tables, own, walk.padded);
    for (int64_t patch = 0; patch < patches; ++patch) {
      lottery.draw(patch, request.uniforms + patch * kTypes * walk.padded, walk.tokens);
      for (int64_t type = 0; type < kTypes; ++type) {
        std::copy_n(walk.tokens + type * walk.padded, paths,
                    drawn.tokens + ((s * patches + patch) * kTypes + type) * paths);
      }
      walk.step(own_scales + patch * kPatch,
                [&](int64_t first, const float* tile) { loops().file(tile, kPatch, first, sorted, values); });
      loops().sort(values, kPatch, paths, sorted);
      for (int64_t t = 0, step = patch * kPatch; t < kPatch && step < request.steps; ++t, ++step) {
        const int64_t at = s * request.steps + step;
        summarise(step ? values + (t - t % lanes) * sorted + t % lanes : first_step, step ? lanes : 1,
                  request, drawn.quantiles + at * request.level_count, drawn.rise + at);
      }
    }
  });
}

void decode(const DecodingTables& tables, const VolatilityFilter& filter, const Start* starts,
            const float* scales, const uint16_t* tokens, int64_t series, int64_t patches, int64_t paths,
            float* returns, int threads) {
  parallel_for(series, threads, [&](int64_t s) {
    Walk walk(tables, filter, starts[s], paths);
    for (int64_t at = s * patches; at < (s + 1) * patches; ++at) {
      for (int64_t type = 0; type < kTypes; ++type) {
        std::copy_n(tokens + (at * kTypes + type) * paths, paths, walk.tokens + type * walk.padded);
      }
      walk.step(scales + at * kPatch, [&](int64_t first, const float* tile) {
        for (int64_t t = 0; t < kPatch; ++t) {
          std::copy_n(tile + t * kColumns, std::min(kColumns, paths - first),
                      returns + (at * kPatch + t) * paths + first);
        }
      });
    }
  });
}

void project(const float* inputs, int64_t rows, int64_t inner, const float* weight, const float* bias,
             int64_t columns, int64_t rectified, bool softmax, float* out, int threads) {
  constexpr int64_t kRows = 32;
  parallel_for(ceil_div(rows, kRows), threads, [&](int64_t task) {
    const int64_t first = task * kRows, count = std::min(kRows, rows - first);
    loops().product(inputs + first * inner, count, inner, weight, bias, columns, out + first * columns);
    for (float* row = out + first * columns; row < out + (first + count) * columns; row += columns) {
      for (int64_t i = rectified; i < columns; ++i) row[i] = std::max(row[i], 0.f);
      if (softmax) active_loops().softmax(row, columns);
    }
  });
}

}  // namespace dualcast::paths
