#include "simd.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX512)

using Floats = float __attribute__((vector_size(64)));
constexpr int kAccumulators = 16;

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline float total(Floats x) { return _mm512_reduce_add_ps(x); }

#include "simd_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx512Loops = {nearest, logits, softmax};

}  // namespace dualcast
#endif
