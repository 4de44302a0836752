// The bodies of FeatureLoops. Each paths_<set>.cpp includes this file after paths_loops.h.

constexpr double kFlat = 1e-9;    // The volatility of a history that never moves.
constexpr double kFaint = 1e-10;  // Added to squared shocks, so that the filter's factor is 1 where flat.
constexpr float kUsualVariance = 0.015f * 0.015f;

// log(above / below). Nearly all ratios are close to 1, where a short series is exact to 1e-13.
inline void log_ratios(const double* above, const double* below, int64_t count, double* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    const double s = (above[i] - below[i]) / (above[i] + below[i]), q = s * s;
    out[i] = s * (2 + q * (2. / 3 + q * (2. / 5 + q * (2. / 7 + q * (2. / 9 + q * (2. / 11))))));
  }
  for (int64_t i = 0; i < count; ++i) {
    if (std::fabs(out[i]) > 0.2) {
      const double ratio = above[i] / below[i];
      out[i] = std::isnormal(ratio) ? std::log(ratio) : std::log(above[i]) - std::log(below[i]);
    }
  }
}

// Of positive, normal numbers.
inline Floats logarithm(Floats x) {
  constexpr int32_t kRootHalf = 0x3f3504f3;
  const Ints bits = reinterpret_cast<Ints>(x), exponent = (bits - kRootHalf) >> 23;
  const Floats mantissa = reinterpret_cast<Floats>(bits - (exponent << 23));
  const Floats s = (mantissa - 1) / (mantissa + 1), q = s * s;
  return __builtin_convertvector(exponent, Floats) * 0.69314718f +
         s * (2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9)))));
}

inline Floats magnitude(Floats x) { return reinterpret_cast<Floats>(reinterpret_cast<Ints>(x) & INT32_MAX); }
inline Floats within(Floats x, float limit) { return lesser(greater(x, splat(-limit)), splat(limit)); }

// A range's variance is the gap's square plus Parkinson's estimate. It is unknown without the open, which
// holds the night's move, and where the bar does not enclose its open and close, as when only the close is
// adjusted.
void bars(const FilterSettings& s, const Columns& c, int64_t end, int64_t count, double* returns,
          double* ranges, double* volumes) {
  const int64_t first = end - count;
  const double* close = c.close + first;
  log_ratios(close, close - 1, count, returns);
  if (c.open && c.high && c.low) {
    const double *open = c.open + first, *high = c.high + first, *low = c.low + first;
    log_ratios(high, low, count, ranges);
    log_ratios(open, close - 1, count, volumes);
    int64_t known = 0, enclosing = 0;
    for (int64_t i = 0; i < count; ++i) {
      const double energy = ranges[i] * ranges[i] * (0.25 / M_LN2) + volumes[i] * volumes[i];
      const bool finite = energy < INFINITY;
      const bool encloses = finite & (low[i] <= open[i] * s.rounding) & (low[i] <= close[i] * s.rounding) &
                            (open[i] <= high[i] * s.rounding) & (close[i] <= high[i] * s.rounding);
      known += finite;
      enclosing += encloses;
      ranges[i] = encloses ? energy : NAN;
    }
    // On another basis, a wide bar may still happen to enclose its close.
    if (enclosing < s.enclosing_share * known) std::fill_n(ranges, count, NAN);
  } else {
    std::fill_n(ranges, count, NAN);
  }
  c.volume ? std::copy_n(c.volume + first, count, volumes) : std::fill_n(volumes, count, NAN);
}

// How far an estimate counts: not at all below one number of standard errors, and in full from the other.
inline double belief(double estimate, double variance, const double (&evidence)[2]) {
  const double clarity = std::fabs(estimate) / std::sqrt(variance + kFlat * kFlat * kFlat * kFlat);
  return std::clamp((clarity - evidence[0]) / (evidence[1] - evidence[0]), 0.0, 1.0);
}

// Takes any plain drift and persistence out of the returns, and puts them in `start`.
inline void detrend(const FilterSettings& s, double* returns, int64_t count, Start& start) {
  const double fading = std::exp2(-1 / s.drift_half_life);
  double sum = 0, weights = 0, weighted = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += returns[i];
    weights = fading * weights + 1;
    weighted = fading * weighted + returns[i];
  }
  const double plain = sum / count, mean = weighted / weights;
  double squares = 0, covariance = 0, squared_products = 0, doubt = 0, before = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double centred = returns[i] - plain, product = centred * before;
    squares += centred * centred;
    covariance += product;
    squared_products += product * product;
    doubt = fading * fading * doubt + (returns[i] - mean) * (returns[i] - mean);
    before = centred;
  }
  const double slope =
      std::clamp(covariance / (squares + kFlat * kFlat), -s.most_persistence, s.most_persistence);
  // White's standard error, since a wild month can fake a slope.
  const double persistence = slope * belief(covariance, squared_products, s.persistence_evidence);
  // A few bars say little about their own spread.
  doubt *= std::max((1 + slope) / (1 - slope), 1.0) * (1 + double{kPatch} / count) / (weights * weights);
  double drift = mean * belief(mean, doubt, s.drift_evidence);
  if (count < s.drift_bars && std::fabs(drift) > s.highest_yield) drift = 0;
  start.drift = drift;
  start.persistence = persistence;
  start.deviation = returns[count - 1] - drift;
  for (int64_t i = count - 1; i > 0; --i) returns[i] -= drift + persistence * (returns[i - 1] - drift);
  returns[0] -= drift;
}

// Exponential means, which start from the mean of the first patch.
class RunningMean {
 public:
  template <typename T>
  RunningMean(const T* values, double rate) : rate_(rate), mean_(0) {
    for (int64_t i = 0; i < kPatch; ++i) mean_ += values[i] / double{kPatch};
  }
  double add(double value) { return mean_ = (1 - rate_) * mean_ + rate_ * value; }
  operator double() const { return mean_; }

 private:
  double rate_, mean_;
};

// The log of each volume over its recent level.
inline void volume_surprises(const Bars& bars, double rate, float* known, float* out) {
  for (int64_t i = 0; i < bars.count; ++i) {
    const float volume = bars.volumes[i] / bars.scales[i];
    known[i] = (volume > 1e-37f) & (volume < INFINITY);
    out[i] = known[i] ? volume : 1;
  }
  for (int64_t i = 0; i < bars.count; i += kLanes) store(out + i, kLanes, logarithm(load(out + i)));
  RunningMean level(out, rate), weight(known, rate);
  for (int64_t i = 0; i < bars.count; ++i) {
    const double surprise = out[i] - level.add(out[i]) / (weight.add(known[i]) + 1e-9);
    out[i] = known[i] ? surprise : NAN;
  }
}

double standardise(const FilterSettings& s, const Bars& bars, bool to_forecast, const Patches& out,
                   Start& start) {
  const int64_t count = bars.count;
  thread_local Buffer<double> buffer;
  double* __restrict shocks = buffer.hold(5 * count);
  double *energy = shocks + count, *ranges = energy + count, *signed_energy = ranges + count;
  double* variances = signed_energy + count;
  volume_surprises(bars, s.volume_rate, out.values, out.volumes);

  start = {};
  std::copy_n(bars.returns, count, shocks);
  if (to_forecast && s.follows_trends) detrend(s, shocks, count, start);
  for (int64_t i = 0; i < count; ++i) shocks[i] /= bars.scales[i];
  double power = 0;
  for (int64_t i = 0; i < count; ++i) power += shocks[i] * shocks[i];
  const double volatility = std::max(std::sqrt(power / count), kFlat);
  const double scale = to_forecast ? volatility / std::clamp(volatility, s.lowest, s.highest) : 1;
  for (int64_t i = 0; i < count; ++i) {
    shocks[i] *= 1 / scale;
    energy[i] = shocks[i] * shocks[i] + kFaint;
    ranges[i] = bars.ranges[i] / (bars.scales[i] * bars.scales[i] * scale * scale);
  }

  if (s.share > 0) {
    RunningMean slow(energy, s.slow_rate);
    for (int64_t i = 0; i < count; ++i) {
      // A wrong high or low has far more than a real range.
      ranges[i] = std::min(ranges[i], s.widest_range * slow.add(energy[i]));
      if (i % kPatch == kPatch - 1) out.means[i / kPatch * kMeans + 1] = slow;
    }
    for (int64_t i = 0; i < count; ++i) {
      energy[i] += ranges[i] == ranges[i] ? s.range_share * (ranges[i] - energy[i]) : 0;
      signed_energy[i] = energy[i] * (1 + (shocks[i] < 0 ? s.leverage : shocks[i] > 0 ? -s.leverage : 0));
    }
    RunningMean level(energy, s.slow_rate), fast(signed_energy, s.fast_rate);
    RunningMean recent(energy, std::sqrt(s.fast_rate * s.slow_rate));
    for (int64_t first = 0; first < count; first += kPatch) {
      for (int64_t i = first; i < first + kPatch; ++i) {
        variances[i] = 1 - s.share + s.share * fast / level;
        level.add(energy[i]), fast.add(signed_energy[i]), recent.add(energy[i]);
      }
      float* means = out.means + first / kPatch * kMeans;
      means[0] = 1 - s.share + s.share * fast / level, means[2] = level, means[3] = recent;
    }
    start.fast = fast / level * slow;
    start.slow = slow;
  } else {
    std::fill_n(variances, count, 1.0);
    std::fill_n(out.means, count / kPatch * kMeans, 1.f);
    start.fast = start.slow = power / count / (scale * scale) + kFaint;
  }
  const double now = start.slow + s.share * (start.fast - start.slow);
  start.ceiling = std::hypot(s.ceiling_ratio * std::sqrt(now), s.ceiling_margin);
  for (int64_t i = 0; i < count; ++i) {
    out.values[i] = variances[i];
    out.ranges[i] = ranges[i] / variances[i];
  }
  for (int64_t i = 0; i < count; i += kLanes)
    store(out.values + i, kLanes, inverse_root(load(out.values + i)));
  for (int64_t i = 0; i < count; ++i) out.values[i] *= shocks[i];
  return scale;
}

// Means over a patch with half-lives of 1.5, 3 and 6 bars, and then the plain one.
struct Fading {
  float weights[4][kPatch];
  constexpr Fading() : weights() {
    constexpr double kRates[] = {0.6299605249474366, 0.7937005259840998, 0.8908987181403393, 1};
    for (int k = 0; k < 4; ++k) {
      double sum = 0, weight = 1;
      for (int64_t t = 0; t < kPatch; ++t) sum = sum * kRates[k] + 1;
      for (int64_t t = kPatch - 1; t >= 0; --t, weight *= kRates[k]) weights[k][t] = weight / sum;
    }
  }
};
constexpr Fading kFading;
constexpr int kPlain = 3;

template <typename F>
inline Floats patch_mean(int kind, F value) {
  Floats sum = {};
  for (int t = 0; t < kPatch; ++t) sum = fmadd(splat(kFading.weights[kind][t]), value(t), sum);
  return sum;
}

// Each lane takes a patch of `size` numbers. Lanes past `count` repeat the first.
template <int kSize>
inline void by_lane(const float* rows, int64_t count, Floats (&out)[kSize]) {
  alignas(64) float turned[kSize][kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int t = 0; t < kSize; ++t) turned[t][lane] = rows[(lane < count ? lane : 0) * kSize + t];
  }
  std::memcpy(out, turned, sizeof turned);
}

// The share of a patch's values that are known, and then their quickest, slowest and plain means.
inline void known_means(const float* rows, int64_t count, Floats* out) {
  Floats x[kPatch];
  by_lane(rows, count, x);
  for (int kind : {0, 2, kPlain}) {
    out[0] = patch_mean(kind, [&](int t) { return x[t] == x[t] ? splat(1) : Floats{}; });
    out[std::max(kind, 1)] =
        patch_mean(kind, [&](int t) { return x[t] == x[t] ? x[t] : Floats{}; }) / (out[0] + 1e-9f);
  }
}

void describe(const FilterSettings& s, const Patches& patches, int64_t count, float* features,
              int64_t stride) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t left = count - first;
    Floats x[kPatch], means[kMeans], f[kFeatures];
    by_lane(patches.values + first * kPatch, left, x);
    by_lane(patches.means + first * kMeans, left, means);
    if (s.still_bars[0] != 0) {
      const Floats still = patch_mean(kPlain, [&](int t) { return x[t] == 0 ? splat(1) : Floats{}; });
      const Floats level = 1 / inverse_root(lesser(means[1], splat(kUsualVariance)));
      for (int t = 0; t < kPatch; ++t)
        x[t] = ((still > 0.5f) & (x[t] == 0)) ? level * float(s.still_bars[t]) : x[t];
    }
    const Floats drift = patch_mean(kPlain, [&](int t) { return x[t]; });
    const Floats power = patch_mean(kPlain, [&](int t) { return x[t] * x[t]; }) + 1e-10f;
    const Floats variance = greater(power - drift * drift, power / (kPatch + 1));
    const Floats standardised = 4 * drift * inverse_root(variance), unit = inverse_root(power);
    f[0] = f[4] = splat(1);
    f[1] = within(logarithm(variance / kUsualVariance), 8);
    f[2] = standardised / (1 + magnitude(standardised) / 6);
    f[3] = magnitude(f[2]) - 0.7f;

    for (Floats& value : x) value *= unit;
    f[5] = 4 * logarithm(patch_mean(kPlain, [&](int t) { return magnitude(x[t]); }) + 0.1f) + 0.5f;
    f[6] = 2.5f * patch_mean(kPlain, [&](int t) { return x[t] * magnitude(x[t]); });
    for (int lag : {1, 2}) {
      f[6 + lag] = 2.5f * patch_mean(kPlain, [&](int t) { return t < lag ? Floats{} : x[t] * x[t - lag]; });
    }
    for (int kind = 0; kind < kPlain; ++kind) {
      f[9 + kind] = 1.5f * logarithm(patch_mean(kind, [&](int t) { return x[t] * x[t]; }) + 0.1f);
      f[12 + kind] = 2 * patch_mean(kind, [&](int t) { return x[t]; });
      f[32 + kind] = within(logarithm(means[1 + kind] / kUsualVariance), 8);
    }
    // Where the large moves fell: earnings come back after a quarter.
    for (int t = 0; t < kPatch; ++t) f[15 + t] = 0.3f * logarithm(x[t] * x[t] + 0.5f);
    f[31] = 2 * logarithm(means[0]);
    known_means(patches.ranges + first * kPatch, left, f + 35);
    known_means(patches.volumes + first * kPatch, left, f + 39);
    for (int k = 1; k < 4; ++k) {
      f[35 + k] = 2 * f[35] * lesser(logarithm(f[35 + k] / power + 0.05f), splat(3));
      f[39 + k] = 2 * f[39] * within(f[39 + k], 2);
    }
    for (int lane = 0; lane < std::min<int64_t>(left, kLanes); ++lane) {
      for (int k = 0; k < kFeatures; ++k) features[(first + lane) * stride + k] = f[k][lane];
    }
  }
}

constexpr FeatureLoops kFeatureLoops = {bars, standardise, describe};
