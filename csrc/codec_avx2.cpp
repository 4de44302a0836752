#include "codec.h"

#ifdef DUALCAST_X86
namespace dualcast::codec {
namespace {
DUALCAST_BEGIN_TARGET(DUALCAST_AVX2)

#define DUALCAST_VECTOR_BYTES 32
#include "codec_loops.h"

DUALCAST_END_TARGET
}  // namespace

const Loops kAvx2Loops = kLoops;

}  // namespace dualcast::codec
#endif
