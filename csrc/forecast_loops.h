// The bodies of ForecastLoops. Each paths_<set>.cpp includes this file after paths_loops.h, and after
// defining rungs_below(): how many of 32 numbers on a cache line are at most a mark.

inline void to_probabilities(float* logits, int64_t count) {
  Floats tops = load(logits), sums = {};
  for (int64_t i = 0; i < count; i += kLanes) tops = greater(tops, load(logits + i));
  float top = tops[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, tops[lane]);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp_nonpositive(load(logits + i) - top);
    store(logits + i, kLanes, weights);
    sums += weights;
  }
  const float inverse = 1 / total(sums);
  for (int64_t i = 0; i < count; i += kLanes) store(logits + i, kLanes, load(logits + i) * inverse);
}

// Returns the sum of the weights. Integers sum the same in any order.
inline float to_ladder(const float* weights, int64_t count, int16_t* ladder) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints) / 2)));
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) sums += load(weights + i);
  const float sum = total(sums), unit = kWhole / std::max(sum, 1e-25f);
  int32_t below = 0;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints own = running_sums(__builtin_convertvector(load(weights + i) * unit, Ints));
    const Ints shares = (own + below) >> 15;
    const Shorts rungs = __builtin_convertvector(shares < INT16_MAX ? shares : Ints{} + INT16_MAX, Shorts);
    std::memcpy(ladder + i, &rungs, sizeof rungs);
    below += own[kLanes - 1];
  }
  return sum;
}

void climb(const Tables& tables, float* summaries, float* groups, float* bands, float* given,
           Ladders& ladders) {
  const int64_t size = tables.band_size;
  to_probabilities(summaries, kBands * size);
  for (int64_t b = 0; b < kBands; ++b)
    bands[b] = to_ladder(summaries + b * size, size, ladders.summaries + b * size);
  to_ladder(bands, kBands, ladders.bands);
  to_probabilities(groups, kGroups);
  for (int64_t at = 0; at < kClasses * kClasses * kGroups; at += kGroups) {
    for (int64_t g = 0; g < kGroups; ++g) given[at + g] = groups[g] * tables.given[at + g];
    const float inverse = 1 / to_ladder(given + at, kGroups, ladders.groups + at);
    for (int64_t g = 0; g < kGroups; ++g) given[at + g] *= inverse;
  }
}

// The tokens of kColumns paths, decoded. Each word of a shape holds four bars.
struct alignas(64) Drawing {
  float drift[kColumns], volatility[kColumns], inverse_size[kColumns];
  int32_t shape[kPatch / 4][kColumns];
};

inline void pick(const Tables& tables, const Ladders& ladders, const int16_t* marks, int64_t stride,
                 Drawing& __restrict drawn) {
  const int64_t size = tables.band_size;
  // One loop for each draw, since the processor overlaps short chains better. A NaN would count every rung.
  int32_t at[kColumns];
  for (int64_t i = 0; i < kColumns; ++i) at[i] = (rungs_below(ladders.bands, marks[i]) & (kBands - 1)) * size;
  for (int64_t i = 0; i < kColumns; ++i) {
    const int16_t* ladder = ladders.summaries + at[i];
    int32_t rank = rungs_below(ladder, marks[stride + i]);
    for (int64_t more = 32; more < size; more += 32) rank += rungs_below(ladder + more, marks[stride + i]);
    at[i] += rank & (size - 1);
  }
  for (int64_t i = 0; i < kColumns; ++i) {
    const Summary& summary = tables.regimes[at[i]];
    drawn.drift[i] = summary.drift;
    drawn.volatility[i] = summary.volatility * kShapeUnit;
    drawn.inverse_size[i] = summary.inverse_size;
    const int16_t* ladder =
        ladders.groups + (marks[4 * stride + i] * kClasses + tables.drift_classes[at[i]]) * kGroups;
    at[i] = (rungs_below(ladder, marks[2 * stride + i]) & (kGroups - 1)) * tables.group_size +
            marks[3 * stride + i];
  }
  for (int64_t i = 0; i < kColumns; i += 4) {
    // Four shapes of four words each, transposed.
    using Four = int32_t __attribute__((vector_size(16)));
    Four rows[4], mixed[4];
    for (int r = 0; r < 4; ++r) std::memcpy(&rows[r], tables.shapes + at[i + r] * kPatch, kPatch);
    for (int round = 0; round < 2; ++round) {
      for (int r = 0; r < 2; ++r) {
        mixed[2 * r] = Four{rows[r][0], rows[r + 2][0], rows[r][1], rows[r + 2][1]};
        mixed[2 * r + 1] = Four{rows[r][2], rows[r + 2][2], rows[r][3], rows[r + 2][3]};
      }
      std::copy_n(mixed, 4, rows);
    }
    for (int word = 0; word < 4; ++word) std::memcpy(drawn.shape[word] + i, &rows[word], sizeof(Four));
  }
}

void walk(const Tables& tables, const Ladders& ladders, const VolatilityFilter& filter_, const Start& start_,
          const float* scales, const int16_t* marks, int64_t stride, int64_t bars, Walkers& w,
          float* const* out) {
  using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
  Drawing drawn;
  pick(tables, ladders, marks, stride, drawn);
  const VolatilityFilter filter = filter_;  // Copies, which the stores below cannot alias.
  const Start start = start_;
  for (float& most : drawn.inverse_size) most *= start.ceiling;
  for (int64_t t = 0; t < bars; ++t) {
    const int shift = 24 - 8 * (t % 4);
    const auto value = [&](int64_t i) {
      const Words word = reinterpret_cast<Words>(load_ints(drawn.shape[t / 4] + i));
      const Floats bar = __builtin_convertvector(reinterpret_cast<Ints>(word << shift) >> 24, Floats);
      return fmadd(load(drawn.volatility + i), bar, load(drawn.drift + i));
    };
    advance(filter, start, scales[t], value, drawn.inverse_size, w);
    if (out[t]) std::memcpy(out[t], w.total, sizeof w.total);
  }
}

double volatility(float* returns, int64_t count) {
  const int64_t padded = ceil_div(count, kLanes) * kLanes;
  std::fill(returns + count, returns + padded, 0.f);
  Floats sums = {}, squares = {}, largest = {};
  for (int64_t i = 0; i < padded; i += kLanes) {
    // expm1 of a 32nd by its series, and then doubled five times, which keeps a small return's digits.
    const Floats y = load(returns + i) * (1.f / 32);
    Floats simple = y * (1 + y * (1.f / 2 + y * (1.f / 6 + y * (1.f / 24 + y * (1.f / 120)))));
    for (int doubling = 0; doubling < 5; ++doubling) simple *= simple + 2;
    store(returns + i, kLanes, simple);
    sums += simple, largest = greater(y * y, largest);
  }
  const float mean = total(sums) / count;
  std::fill(returns + count, returns + padded, mean);
  for (int64_t i = 0; i < padded; i += kLanes)
    squares += (load(returns + i) - mean) * (load(returns + i) - mean);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (largest[lane] > 1.f / 64) return NAN;
  }
  return std::sqrt(total(squares) / count);
}

constexpr ForecastLoops kForecastLoops = {climb, walk, volatility};
