#include "decoder.h"
#include "simd.h"

namespace dualcast {
namespace {

using Floats = float __attribute__((vector_size(16)));
constexpr int kAccumulators = 8;
inline Floats splat(float x) { return Floats{x, x, x, x}; }
inline Floats fmadd(Floats a, Floats b, Floats c) { return a * b + c; }
inline float total(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
#include "simd_loops.h"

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
