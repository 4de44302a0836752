// The bodies of codec::Loops. Each codec_<set>.cpp includes this file in its own anonymous namespace.

#include "simd_math.h"

using Block = Scores::Block;
using Bytes = uint8_t __attribute__((vector_size(DUALCAST_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(DUALCAST_VECTOR_BYTES)));
constexpr int kParts = kLine / kLanes;  // Vectors in a cache line.

#if DUALCAST_VECTOR_BYTES == 64
inline __m256i halves(Bytes x) {
  return _mm256_max_epu8(_mm512_castsi512_si256((__m512i)x), _mm512_extracti64x4_epi64((__m512i)x, 1));
}
inline uint64_t at_least(Bytes x, Bytes floor) { return _mm512_cmpge_epu8_mask((__m512i)x, (__m512i)floor); }
#elif DUALCAST_VECTOR_BYTES == 32
inline __m256i halves(Bytes x) { return (__m256i)x; }
inline uint64_t at_least(Bytes x, Bytes floor) {
  return uint32_t(_mm256_movemask_epi8((__m256i)(x >= floor)));
}
#endif

#if DUALCAST_VECTOR_BYTES > 16
inline int largest(Bytes x) {
  const __m256i half = halves(x);
  const __m128i flipped = ~_mm_max_epu8(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
  return 255 - _mm_extract_epi16(_mm_minpos_epu16(_mm_min_epu8(flipped, _mm_srli_epi16(flipped, 8))), 0);
}
#else
inline int largest(Bytes x) {
  uint8_t top = 0;
  for (size_t i = 0; i < sizeof x; ++i) top = std::max<uint8_t>(top, x[i]);
  return top;
}
inline uint64_t at_least(Bytes x, Bytes floor) {
  const auto passed = x >= floor;
  uint64_t halves[2];
  std::memcpy(halves, &passed, sizeof halves);
  // The product gathers one bit of each byte in the top byte.
  for (uint64_t& half : halves) half = (half & 0x8040201008040201) * 0x0101010101010101 >> 56;
  return halves[0] | halves[1] << 8;
}
#endif

// A bit for each of 64 masks that is not zero.
inline uint64_t nonzero(const uint64_t* masks) {
  uint64_t bits = 0;
#if DUALCAST_VECTOR_BYTES == 64
  for (int i = 0; i < 64; i += 8) {
    bits |= uint64_t{_mm512_cmpneq_epi64_mask(_mm512_loadu_si512(masks + i), __m512i{})} << i;
  }
#elif DUALCAST_VECTOR_BYTES == 32
  for (int i = 0; i < 64; i += 4) {
    const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(masks + i));
    bits |= uint64_t(_mm256_movemask_pd((__m256d)(some == 0)) ^ 15) << i;
  }
#else
  for (int i = 0; i < 64; ++i) bits |= uint64_t{masks[i] != 0} << i;
#endif
  return bits;
}

inline Bytes part_of(const Block& block, int part) {
  Bytes bytes;
  std::memcpy(&bytes, block.bytes + part * sizeof bytes, sizeof bytes);
  return bytes;
}

inline void store(float* target, Floats values) { store(target, kLanes, values); }

inline float dot(const float* a, const float* b, int64_t size) {
  Floats sum = {};
  for (int64_t i = 0; i < size; i += kLanes) sum = fmadd(load(a + i), load(b + i), sum);
  return total(sum);
}

inline float mean(const float* patch) {
  Floats sum = {};
  for (int i = 0; i < kPatch; i += kLanes) sum += load(patch + i);
  return total(sum) / kPatch;
}

inline float squared_distance(const float* a, const float* b, int64_t size) {
  Floats sum = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats gap = load(a + i) - load(b + i);
    sum = fmadd(gap, gap, sum);
  }
  return total(sum);
}

inline void subtract(const float* a, const float* b, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(a + i) - load(b + i));
}

// kStride, unless 0, is left.row_stride. As a constant it folds into the instructions that read `left`.
template <int64_t kStride>
inline void multiply_at(const Operand& left, const Plane& right, const Operand& base, Plane& product) {
  constexpr int kSums = kLanes == 16 ? 16 : 8, kRows = kSums / kParts;
  const int64_t depth = right.rows, columns = right.columns, stride = kStride ? kStride : left.row_stride;
  const int64_t base_stride = base.row_stride;
  for (int64_t row = 0; row < product.rows; row += kRows) {
    for (int64_t column = 0; column < columns; column += kLine) {
      Floats sums[kRows][kParts];
      const float* start = base.values + row * base_stride + column * base.column_stride;
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r, start += base_stride) {
        for (int part = 0; part < kParts; ++part) sums[r][part] = load(start + part * kLanes);
      }
      const float *factors = left.values + row * stride, *line = right[0] + column;
      int64_t k = 0;
      do {
#pragma GCC unroll 16
        for (int i = 0; i < kSums; ++i) {
          Floats& sum = sums[i / kParts][i % kParts];
          sum = fmadd(splat(factors[i / kParts * stride]), load(line + i % kParts * kLanes), sum);
        }
        factors += left.column_stride;
        line += columns;
      } while (++k < depth);
      float* out = product[row] + column;
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r, out += columns) {
        for (int part = 0; part < kParts; ++part) store(out + part * kLanes, sums[r][part]);
      }
    }
  }
}

inline void multiply(const Operand& left, const Plane& right, const Operand& base, Plane& product) {
  const int64_t stride = left.row_stride;
  (stride == 1    ? multiply_at<1>
   : stride == 16 ? multiply_at<16>
   : stride == 64 ? multiply_at<64>
                  : multiply_at<0>)(left, right, base, product);
}

// sums + a . b, where each lane of a and b holds two 16-bit integers.
inline Words pair_product(Words sums, Words a, Words b) {
#if DUALCAST_VECTOR_BYTES == 64
  return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif DUALCAST_VECTOR_BYTES == 32
  return sums + (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto high = [](Words x) { return (Words)((Ints)x >> 16); };
  return sums + high(a) * high(b) + high(a << 16) * high(b << 16);
#endif
}

inline void round_scores(const Plane& rows, int64_t count, const Scores& scores, bool with_norms,
                         const Beam* beam, Block* out) {
  constexpr int kRows = kLanes == 16 ? 4 : 2, kAhead = kLanes == 16 ? 2 : 1;
  const int64_t pairs = rows.columns / 2, blocks = scores.blocks, latest = scores.tables.size() - 1;
  const int shift = scores.shift;
  std::vector<uint32_t> fixed(count * pairs);
  for (int64_t i = 0; i < count * rows.columns; i += kLanes) {
    using Shorts = int16_t __attribute__((vector_size(DUALCAST_VECTOR_BYTES / 2)));
    // The low bits of a sum with 1.5 x 2^23 hold the nearest integer. A row that overflows is beyond reach.
    const Shorts shorts =
        __builtin_convertvector((Ints)(load(rows[0] + i) * scores.row_scale + 12582912.f), Shorts);
    std::memcpy(&fixed[i / 2], &shorts, sizeof shorts);
  }
  const Candidate* next = beam ? beam->candidates.data() : nullptr;
  const Candidate* const last = beam ? next + beam->patches * beam->width : nullptr;
  for (int64_t block = 0; block < blocks; ++block) {
    for (int64_t row = 0; row < count; row += kRows) {
      for (int part = 0; part < kParts; ++part) {
        const Block* ahead[kAhead];
        for (const Block*& table : ahead)
          table = scores.looked_up(latest, next != last ? next++->codes[latest] : 0);
        const Block* words = &scores.fixed[block * (pairs + 1) * 4];
        Words sums[kRows][4];
#pragma GCC unroll 16
        for (int i = 0; i < kRows * 4; ++i) {
          sums[i / 4][i % 4] =
              with_norms ? (Words)part_of(words[pairs * 4 + i % 4], part) : Words{} + (1u << (shift - 1));
        }
        int64_t p = 0;
        do {
          // A few lines at a time, for a burst of prefetches would stall the arithmetic that is to hide them.
          for (const Block* table : ahead) {
            __builtin_prefetch(table + 2 * p, 0, 2);
            __builtin_prefetch(table + 2 * p + 1, 0, 2);
          }
#pragma GCC unroll 16
          for (int i = 0; i < kRows * 4; ++i) {
            Words& sum = sums[i / 4][i % 4];
            sum = pair_product(sum, Words{} + fixed[(row + i / 4) * pairs + p],
                               (Words)part_of(words[p * 4 + i % 4], part));
          }
        } while (++p < pairs);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          Words packed = {};
#pragma GCC unroll 4
          for (int v = 0; v < 4; ++v)
            packed |= (v < 3 ? sums[r][v] >> (shift - 8 * v) : sums[r][v] << (24 - shift)) & 0xffu << 8 * v;
          std::memcpy(out[(row + r) * blocks + block].bytes + part * sizeof packed, &packed, sizeof packed);
        }
      }
    }
  }
}

// The steps of the search, a patch at a time. With kUsual, the default sizes are known to the compiler.
template <bool kUsual>
class Search {
 public:
  Search(const Scores& scores, const Scores& third, Beam& beam)
      : scores_(scores), third_(third), beam_(beam) {}

  // A sum of n rounded terms is within n / 2 of the truth, so the best codeword's is within n of the top.
  void extend(const float* latent, const Plane& first, int64_t patch) {
    go_to(patch);
    for (int64_t k = 0; k < width(); ++k) {
      subtract(latent, first[0] + candidates_[k].codes[0] * columns(), columns(), residual(k));
      candidates_[k].error = dot(residual(k), residual(k), columns());
    }
    add_scores<1>();
    for (int64_t k = 0; k < width(); ++k) tops_[k] -= 2 + scores_.slack;
    measure();
    for (int64_t k = 0; k < width(); ++k) {
      const uint32_t code = best_[k], bits = best_[k] >> 32;
      candidates_[k].codes[1] = code;
      std::memcpy(&candidates_[k].error, &bits, sizeof bits);
      subtract(residual(k), words_ + code * columns(), columns(), residual(k));
    }
  }

  // The final error is the residual's less twice the score, so all of a patch's candidates share one bar.
  void finish(int64_t patch) {
    go_to(patch);
    add_scores<2>();
    const float steps = scores_.scale / 2;
    float lead = -INFINITY;
    for (int64_t k = 0; k < width(); ++k) {
      const float error = candidates_[k].error;
      lead = std::max(lead, error <= scores_.reach ? tops_[k] - error * steps : -INFINITY);
    }
    for (int64_t k = 0; k < width(); ++k)
      tops_[k] = lead + candidates_[k].error * steps - (3 + scores_.slack);
    measure();
    int64_t winner = 0;
    for (int64_t k = 1; k < width(); ++k) winner = best_[k] >> 32 < best_[winner] >> 32 ? k : winner;
    candidates_[0] = candidates_[winner];
    candidates_[0].codes[2] = static_cast<uint32_t>(best_[winner]);
  }

 private:
  int64_t width() const { return kUsual ? 8 : beam_.width; }
  int64_t blocks() const { return kUsual ? 16 : scores_.blocks; }
  int64_t columns() const { return kUsual ? kLine : scores_.words.columns; }
  float* residual(int64_t k) const { return residuals_ + k * columns(); }

  void go_to(int64_t patch) {
    candidates_ = &beam_.candidates[patch * width()];
    residuals_ = beam_.residuals[patch * width()];
    shared_ = &beam_.shared[patch * blocks()];
  }

  // Adds up each candidate's rounded scores, and keeps the top one.
  template <int kLevel>
  void add_scores() {
    for (int64_t k = 0, count = blocks(); k < width(); ++k) {
      const int32_t* codes = candidates_[k].codes;
      const Block *shared = shared_, *first = scores_.looked_up(0, codes[0]);
      const Block* other = third_.looked_up(kLevel - 1, codes[kLevel - 1]);
      Block* sums = sums_ + k * count;
      Bytes top = {};
#pragma GCC unroll 16
      for (int64_t block = 0; block < count; ++block) {
        if (kLevel == 1) __builtin_prefetch(other + block, 0, 2);
        for (int part = 0; part < kParts; ++part) {
          Bytes sum = part_of(shared[block], part) + part_of(first[block], part);
          if (kLevel == 2) sum += part_of(other[block], part);
          std::memcpy(sums[block].bytes + part * sizeof sum, &sum, sizeof sum);
          top = sum > top ? sum : top;
        }
      }
      tops_[k] = largest(top);
    }
  }

  // Measures, in float32, the codewords whose sums are above their candidate's bar in tops_. best_ gets each
  // candidate's least error in its high half and the code in its low half, so ties go to the first.
  void measure() {
    const int64_t count = blocks(), last = scores_.size - 1;
    for (int64_t k = 0; k < width(); ++k) {
      best_[k] = UINT64_MAX;
      const uint8_t least = candidates_[k].error <= scores_.reach ? std::clamp(tops_[k] + 1, 0.f, 255.f) : 0;
      const Bytes floor = Bytes{} + least;
      const Block* sums = sums_ + k * count;
      char* bits = reinterpret_cast<char*>(masks_ + k * count);
#pragma GCC unroll 16
      for (int64_t block = 0; block < count; ++block) {
        for (int part = 0; part < kParts; ++part, bits += sizeof floor / 8) {
          const uint64_t mask = at_least(part_of(sums[block], part), floor);
          std::memcpy(bits, &mask, sizeof floor / 8);
        }
      }
    }
    for (int64_t first = 0; first < width() * count; first += 64) {
      for (uint64_t used = nonzero(masks_ + first); used != 0; used &= used - 1) {
        const int64_t index = first + __builtin_ctzll(used), k = index >> __builtin_ctzll(count);
        uint64_t mask = masks_[index];
        do {
          const uint64_t code = std::min((index & (count - 1)) * kBlock + __builtin_ctzll(mask), last);
          const float error = squared_distance(residual(k), words_ + code * columns(), columns());
          uint32_t bits;
          std::memcpy(&bits, &error, sizeof bits);
          best_[k] = std::min(best_[k], uint64_t{bits} << 32 | code);
        } while (mask &= mask - 1);
      }
    }
  }

  const Scores &scores_, &third_;
  Beam& beam_;
  const float* const words_ = scores_.words[0];
  Block* const sums_ = beam_.sums.data();
  float* const tops_ = beam_.tops.data();
  uint64_t *const masks_ = beam_.masks.data(), *const best_ = beam_.best.data();
  Candidate* candidates_ = nullptr;
  float* residuals_ = nullptr;
  const Block* shared_ = nullptr;
};

template <bool kUsual>
inline void complete_as(const Plane& latents, const Plane& first, const Scores& second, const Scores& third,
                        Beam& beam) {
  const int64_t count = round_up(beam.patches, 4);
  round_scores(latents, count, second, true, &beam, beam.shared.data());
  Search<kUsual> middle(second, third, beam);
  for (int64_t patch = 0; patch < beam.patches; ++patch) middle.extend(latents[patch], first, patch);
  round_scores(latents, count, third, true, &beam, beam.shared.data());
  Search<kUsual> end(third, third, beam);
  for (int64_t patch = 0; patch < beam.patches; ++patch) end.finish(patch);
}

inline void complete(const Plane& latents, const Plane& first, const Scores& second, const Scores& third,
                     Beam& beam) {
  const bool usual = beam.width == 8 && second.blocks == 16 && latents.columns == kLine;
  (usual ? complete_as<true> : complete_as<false>)(latents, first, second, third, beam);
}

inline void renormalise(Plane& shapes, float* factors) {
  for (int64_t row = 0; row < shapes.rows; ++row) {
    float* shape = shapes[row];
    const float centre = mean(shape);
    for (int i = 0; i < kPatch; i += kLanes) store(shape + i, load(shape + i) - centre);
    factors[row] = 1 / std::sqrt(dot(shape, shape, kPatch) / kPatch + 1e-8f);
  }
  for (int64_t row = 0; row < shapes.rows; ++row) {
    for (int i = 0; i < kPatch; i += kLanes) store(shapes[row] + i, load(shapes[row] + i) * factors[row]);
  }
}

inline void shape_gradient(Plane& shapes, const float* factors, const Plane& wanted, float weight) {
  for (int64_t row = 0; row < shapes.rows; ++row) {
    float *shape = shapes[row], miss[kPatch];
    subtract(shape, wanted[row], kPatch, miss);
    const float centre = mean(miss), along = dot(miss, shape, kPatch) / kPatch, factor = factors[row];
    for (int i = 0; i < kPatch; i += kLanes) {
      store(shape + i, (load(miss + i) - centre - load(shape + i) * along) * (2 * weight * factor));
    }
  }
}

// Three passes, so that the chains of square roots and divisions of different rows overlap.
inline void latent_gradient(Plane& gradient, const Plane& latents, const Plane& quantised, float weight) {
  const int64_t size = gradient.columns;
  for (int64_t first = 0; first < gradient.rows; first += kLine) {
    float to_e[kLine], to_q[kLine], reflected[kLine], turned[kLine];
    for (int r = 0; r < kLine; ++r) {
      const float *latent = latents[first + r], *word = quantised[first + r];
      to_e[r] = 1 / std::max(std::sqrt(dot(latent, latent, size)), 1e-6f);
      to_q[r] = 1 / std::max(std::sqrt(dot(word, word, size)), 1e-6f);
    }
    for (int r = 0; r < kLine; ++r) {
      const float *latent = latents[first + r], *word = quantised[first + r], *slope = gradient[first + r];
      Floats length = {}, along = {};
      for (int64_t i = 0; i < size; i += kLanes) {
        const Floats between = load(latent + i) * to_e[r] + load(word + i) * to_q[r];
        length = fmadd(between, between, length);
        along = fmadd(between, load(slope + i), along);
      }
      reflected[r] = 2 * total(along) / std::max(total(length), 1e-24f);
      turned[r] = 2 * dot(word, slope, size) * to_q[r];
    }
    for (int r = 0; r < kLine; ++r) {
      const float stretch = std::min(to_e[r] / to_q[r], 10.f);
      for (int64_t i = 0; i < size; i += kLanes) {
        float* slope = gradient[first + r] + i;
        const Floats latent = load(latents[first + r] + i), word = load(quantised[first + r] + i);
        const Floats e = latent * to_e[r], q = word * to_q[r];
        const Floats rotated = load(slope) - (e + q) * reflected[r] + e * turned[r];
        store(slope, rotated * stretch + (latent - word) * (2 * weight));
      }
    }
  }
}

inline void relu(Plane& hidden) {
  for (float *at = hidden[0], *end = hidden[hidden.rows]; at != end; at += kLanes) {
    store(at, load(at) < 0 ? Floats{} : load(at));
  }
}

inline void relu_gradient(Plane& gradient, const Plane& hidden, Plane& sum) {
  const int64_t rows = gradient.rows, columns = gradient.columns;
  for (int64_t i = 0; i < columns; i += kLanes) {
    float* slopes = gradient[0] + i;
    const float* values = hidden[0] + i;
    Floats column = load(sum[0] + i);
    for (int64_t at = 0; at < rows * columns; at += columns) {
      const Floats slope = load(values + at) > 0 ? load(slopes + at) : Floats{};
      store(slopes + at, slope);
      column += slope;
    }
    store(sum[0] + i, column);
  }
}

constexpr Loops kLoops = {multiply,       round_scores,    complete, renormalise,
                          shape_gradient, latent_gradient, relu,     relu_gradient};
