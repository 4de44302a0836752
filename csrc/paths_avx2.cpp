#include "paths.h"

#ifdef DUALCAST_X86
namespace dualcast::paths {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX2)

#define DUALCAST_VECTOR_BYTES 32
#include "simd_math.h"

inline Ints gather(const int32_t* table, Ints at) {
  return reinterpret_cast<Ints>(_mm256_i32gather_epi32(table, reinterpret_cast<__m256i>(at), 4));
}

#include "paths_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx2 = kLoops;

}  // namespace dualcast::paths
#endif
