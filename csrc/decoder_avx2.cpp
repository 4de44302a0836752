#include "decoder.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX2)

#define DUALCAST_VECTOR_BYTES 32
#include "simd_math.h"

constexpr int kTileRows = 3;
constexpr int kZeroPoint = 0;

// Moving the activations' signs to the weights keeps both within 127, so the 16-bit pairs never saturate.
inline Ints dot4(Ints sums, Ints activations, Ints weights) {
  const auto x = reinterpret_cast<__m256i>(activations), w = reinterpret_cast<__m256i>(weights);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(w, x));
  return sums + reinterpret_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#include "decoder_loops.h"

DUALCAST_END_TARGET
}  // namespace

const DecoderLoops kAvx2Decoder = kDecoderLoops;

}  // namespace dualcast
#endif
