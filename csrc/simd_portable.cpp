#include "simd.h"

namespace dualcast {
namespace {

#define DUALCAST_VECTOR_BYTES 16
#include "simd_loops.h"

}  // namespace

const Loops kPortableLoops = {nearest, logits<>, softmax};

}  // namespace dualcast
