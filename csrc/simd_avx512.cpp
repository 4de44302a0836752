#include "simd.h"

#ifdef DUALCAST_X86
namespace dualcast {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX512)

#define DUALCAST_VECTOR_BYTES 64
#include "simd_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx512Loops = {nearest, logits<>, softmax};

}  // namespace dualcast
#endif
