// The instruction set that the native kernels use, chosen at run time.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
#define DUALCAST_X86 1
// GCC 12 warns about its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#define DUALCAST_ARM 1
#include <arm_neon.h>
#endif

#define DUALCAST_AVX2 "avx2,fma,f16c"
#define DUALCAST_AVX512 "avx2,fma,f16c,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#ifdef __clang__
#define DUALCAST_NEON "dotprod"
#else
#define DUALCAST_NEON "arch=armv8.2-a+dotprod"
#endif

// Functions defined between DUALCAST_BEGIN_TARGET(DUALCAST_AVX2) and DUALCAST_END_TARGET may use that set.
// Include shared headers above the region, or the linker may keep the wide copy of an inline function.
#define DUALCAST_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define DUALCAST_BEGIN_TARGET(features) \
  DUALCAST_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define DUALCAST_END_TARGET DUALCAST_PRAGMA(clang attribute pop)
#else
#define DUALCAST_BEGIN_TARGET(features) \
  DUALCAST_PRAGMA(GCC push_options) DUALCAST_PRAGMA(GCC target(features))
#define DUALCAST_END_TARGET DUALCAST_PRAGMA(GCC pop_options)
#endif

namespace dualcast {

// avx512 includes VNNI: Cascade Lake, Zen 4 and later. Skylake servers run avx2.
// neon includes the dot products: Apple silicon, Graviton 2 and later. Only the decoder needs those, since
// the portable loops use the rest of NEON on any 64-bit Arm.
enum class Isa { portable, avx2, avx512, neon };

// The widest set that the processor has, unless set_isa chose another.
Isa active_isa();

std::string isa_name();
std::vector<std::string> supported_isas();

// Throws std::invalid_argument unless `name` is among supported_isas().
void set_isa(const std::string& name);

}  // namespace dualcast
