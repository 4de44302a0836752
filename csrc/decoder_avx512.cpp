#include "decoder.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX512)

#define DUALCAST_VECTOR_BYTES 64
#include "simd_math.h"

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
