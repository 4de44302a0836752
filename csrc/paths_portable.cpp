#include "paths.h"

namespace dualcast::paths {
namespace {

#define DUALCAST_VECTOR_BYTES 16
#include "simd_math.h"

inline Floats rough_inverse_root(Floats x) {
  return 1 / Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}
inline Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
inline Floats greater(Floats a, Floats b) { return a < b ? b : a; }
inline Ints gather(const int32_t* table, Ints at) {
  return Ints{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
}

#include "paths_loops.h"

}  // namespace

const Loops kPortable = kLoops;

}  // namespace dualcast::paths
