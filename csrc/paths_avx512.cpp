#include "paths.h"

#ifdef DUALCAST_X86
namespace dualcast::paths {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX512)

#define DUALCAST_VECTOR_BYTES 64
#include "simd_math.h"

inline Ints gather(const int32_t* table, Ints at) {
  return reinterpret_cast<Ints>(_mm512_i32gather_epi32(reinterpret_cast<__m512i>(at), table, 4));
}

#include "paths_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx512 = kLoops;

}  // namespace dualcast::paths
#endif
