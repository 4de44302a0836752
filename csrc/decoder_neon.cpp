#include "decoder.h"

#ifdef DUALCAST_ARM
namespace dualcast {
namespace {
#ifndef __ARM_FEATURE_DOTPROD
DUALCAST_BEGIN_TARGET(DUALCAST_NEON)
#endif

#define DUALCAST_VECTOR_BYTES 16
#include "simd_math.h"

constexpr int kTileRows = 8;  // Their sums fill 24 of the 32 registers.
constexpr int kZeroPoint = 0;

// Every lane has the same four activations, so only the first is loaded. Before version 16, clang declares
// the intrinsic only if the whole file may use it.
inline Ints dot4(Ints sums, Ints activations, Ints weights) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(activations[0]));
  return sums;
}

#include "decoder_loops.h"

#ifndef __ARM_FEATURE_DOTPROD
DUALCAST_END_TARGET
#endif
}  // namespace

const DecoderLoops kNeonDecoder = kDecoderLoops;

}  // namespace dualcast
#endif
