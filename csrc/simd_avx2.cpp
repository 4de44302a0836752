#include "simd.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX2)

using Floats = float __attribute__((vector_size(32)));
constexpr int kAccumulators = 8;

inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline float total(Floats x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}

#include "simd_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx2Loops = {nearest, logits, softmax};

}  // namespace dualcast
#endif
