#include "decoder.h"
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

constexpr int kTileRows = 8;
constexpr int kZeroPoint = 128;  // VNNI takes its activations unsigned.

// Adds to each lane the dot product of its four activations and four weights. With the intrinsic, GCC 12
// copies every accumulator at every step.
inline Ints dot4(Ints sums, Ints activations, Ints weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(activations), "v"(weights));
  return sums;
}

#include "decoder_loops.h"

DUALCAST_END_TARGET
}  // namespace

const DecoderLoops kAvx512Decoder = kDecoderLoops;

}  // namespace dualcast
#endif
