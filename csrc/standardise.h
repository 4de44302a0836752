// From one window's bars to what the model reads: standardised returns, and the features of each patch.
// dualcast/features/ gives each array's meaning. Training and forecasts run this same code.
#pragma once

#include <cstdint>

#include "paths.h"

namespace dualcast::paths {

constexpr int64_t kFeatures = 43, kMeans = 4;

// As `filter_settings` in dualcast/features/standardise.py lists them.
struct FilterSettings {
  double share, fast_rate, slow_rate, leverage, range_share, lowest, highest, ceiling_ratio, ceiling_margin;
  double follows_trends, drift_half_life, drift_evidence[2], persistence_evidence[2], most_persistence;
  double drift_bars, highest_yield, rounding, enclosing_share, widest_range, volume_rate, still_bars[kPatch];
};

// Flat columns. All but `close` may be null.
struct Columns {
  const double *close, *open, *high, *low, *volume;
};

// One window's log returns, oldest first. Unknown ranges and volumes are NaN.
struct Bars {
  const double *returns, *scales, *ranges, *volumes;
  int64_t count;
};

// One window's share of each array of a Standardised.
struct Patches {
  float *values, *ranges, *volumes;  // [patch, kPatch]
  float* means;                      // [patch, kMeans]
};

struct FeatureLoops {
  // The `count` returns up to the row before `end`, and their bars' ranges and volumes.
  void (*bars)(const FilterSettings& settings, const Columns& columns, int64_t end, int64_t count,
               double* returns, double* ranges, double* volumes);
  // Returns the window's scale. `count` is whole patches.
  double (*standardise)(const FilterSettings& settings, const Bars& bars, bool to_forecast,
                        const Patches& out, Start& start);
  // Writes [count, kFeatures], with rows `stride` apart.
  void (*describe)(const FilterSettings& settings, const Patches& patches, int64_t count, float* features,
                   int64_t stride);
};

extern const FeatureLoops kPortableFeatures, kAvx2Features, kAvx512Features;

}  // namespace dualcast::paths
