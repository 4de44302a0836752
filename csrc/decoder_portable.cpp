#include "decoder.h"

namespace dualcast {
namespace {

#define DUALCAST_VECTOR_BYTES 16
#include "simd_math.h"

constexpr int kTileRows = 2;
constexpr int kZeroPoint = 0;

inline Ints dot4(Ints sums, Ints activations, Ints weights) {
  for (int shift = 0; shift < 32; shift += 8) sums += (activations << shift >> 24) * (weights << shift >> 24);
  return sums;
}

#include "decoder_loops.h"

}  // namespace

const DecoderLoops kPortableDecoder = kDecoderLoops;

}  // namespace dualcast
