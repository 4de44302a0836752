#include "paths.h"

namespace dualcast::paths {
namespace {

#define DUALCAST_VECTOR_BYTES 16
#include "simd_math.h"

inline Ints gather(const int32_t* table, Ints at) {
  return Ints{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

#include "paths_loops.h"

}  // namespace

const Loops kPortable = kLoops;

}  // namespace dualcast::paths
