// A one-pass model's forecast, from windows of prices to quantiles. dualcast/ops/tables.py gives each
// array's meaning, and forecast_torch.py holds the reference. A series is one thread's work, so nothing
// depends on the batch.
#pragma once

#include "decoder.h"
#include "standardise.h"

namespace dualcast::paths {

// As in dualcast/ops/heads.py and tables.py.
constexpr int64_t kBands = 32, kGroups = 32, kClasses = 5, kMarks = 5, kSizeBins = 64;
constexpr float kSizeStep = 0.1f, kLargestBar = 4.2f, kShapeUnit = 1.f / 32;

// A layer as Loops::product takes it.
struct Dense {
  const float *weight, *bias;
  int64_t inputs;
};

struct Summary {
  float drift, volatility, log_size, inverse_size;
};

struct Tables {
  Dense summary_units, group_units, summaries, groups;
  const float* floor;           // [rank]
  const float* given;           // [kClasses, kClasses, kGroups], as factors
  const Summary* regimes;       // [kBands, band_size]
  const int8_t* drift_classes;  // [kBands, band_size]
  const int8_t* shapes;         // [kGroups, group_size, kPatch]
  const float* first_bars;      // [kClasses, 2, kGroups, kSizeBins]
  const float* surprise_edges;  // [kClasses + 1]
  const int32_t* knots;
  int64_t band_size, group_size;
};

// One patch's distributions, as running shares of 2^15 that end at 2^15 - 1.
struct Ladders {
  alignas(64) int16_t bands[kBands], groups[kClasses * kClasses * kGroups];
  int16_t* summaries;  // [kBands, band_size]
};

struct ForecastLoops {
  // Turns logits of S [kBands * band_size] and of the group [kGroups] into probabilities in place, and gives
  // those of the bands [kBands] and of the groups given each pair of classes.
  void (*climb)(const Tables& tables, float* summaries, float* groups, float* bands, float* given,
                Ladders& ladders);
  // Draws a patch of kColumns paths by marks [kMarks, stride], and takes them through its first `bars` bars.
  // Their returns since the origin go to each of out [bars] that is not null.
  void (*walk)(const Tables& tables, const Ladders& ladders, const VolatilityFilter& filter,
               const Start& start, const float* scales, const int16_t* marks, int64_t stride, int64_t bars,
               Walkers& walkers, float* const* out);
  // The standard deviation of the simple returns that these log returns make, which it overwrites. NaN if one
  // is too large for floats. There is room for whole vectors.
  double (*volatility)(float* returns, int64_t count);
};

extern const ForecastLoops kPortableForecast, kAvx2Forecast, kAvx512Forecast;

struct Question {
  const int16_t* marks;  // [patch, kMarks, padded], where `padded` is `paths` rounded up to kColumns
  const double* levels;
  int64_t steps, paths, level_count;
  int64_t ahead;  // Bars that are simulated: up to the first knot that covers `steps`.
};

// Each has a row for each series.
struct Answer {
  double* quantiles;                // [steps, levels]
  double* rise;                     // [steps]
  float* ordered = nullptr;         // [chosen_count, paths]: the returns at some steps, in rising order
  float* walks = nullptr;           // [steps, kept]: the first paths as they were drawn
  const int64_t* chosen = nullptr;  // Those steps, rising from 1.
  int64_t chosen_count = 0, kept = 0;
  double* volatility = nullptr;  // [steps]
};

// What the model has made of some series.
struct Outlook {
  float* readouts;  // [series, bottleneck]
  float* scales;    // [series, ahead]
  Start* starts;
};

void simulate(const Tables& tables, const VolatilityFilter& filter, const Outlook& outlook, int64_t series,
              const Question& question, const Answer& answer, int threads);

// The embedding, and with it the first products of the backbone's one layer, which it has too low a rank to
// need in full.
struct Encoder {
  Dense hidden;     // From features to the units that stand beside them.
  Dense embedding;  // From both to the backbone's width.
  Dense folded;     // From both to as many numbers with the embedding's length, then its keys and values.
  float rest;       // What those numbers lack of the squared length.
  Dense readout;
  const Layer* layer;
  Geometry geometry;
};

struct Windows {
  Columns columns;
  const int64_t *ends, *counts;  // Each reads `count` returns, in whole patches.
  const double* scales;          // [row, past + ahead]
  const int64_t* scale_rows;
  int64_t past, series;
};

void forecast(const Windows& windows, const FilterSettings& settings, const Encoder& encoder,
              const Tables& tables, const Question& question, const Outlook& outlook, const Answer& answer,
              int threads);

const FeatureLoops& feature_loops();

}  // namespace dualcast::paths
