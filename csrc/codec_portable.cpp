#include "codec.h"

namespace dualcast::codec {
namespace {

#define DUALCAST_VECTOR_BYTES 16
#include "codec_loops.h"

}  // namespace

const Loops kPortableLoops = kLoops;

}  // namespace dualcast::codec
