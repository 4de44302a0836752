#include "simd.h"

namespace dualcast {
namespace {

using Floats = float __attribute__((vector_size(16)));  // SSE2 or NEON.
constexpr int kAccumulators = 8;

inline Floats splat(float x) { return Floats{x, x, x, x}; }
inline Floats fmadd(Floats a, Floats b, Floats c) { return a * b + c; }
inline float total(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

#include "simd_loops.h"

}  // namespace

const Loops kPortableLoops = {nearest, logits, softmax};

}  // namespace dualcast
