#include "isa.h"

#include <atomic>
#include <stdexcept>

#if defined(DUALCAST_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dualcast {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "avx512", "neon"};

// From the narrowest.
std::vector<Isa> supported() {
  std::vector<Isa> sets{Isa::portable};
#ifdef DUALCAST_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
    sets.push_back(Isa::avx2);
    if (wide) sets.push_back(Isa::avx512);
  }
#elif defined(DUALCAST_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(Isa::neon);
#elif defined(DUALCAST_ARM) && (defined(__APPLE__) || defined(__ARM_FEATURE_DOTPROD))
  sets.push_back(Isa::neon);  // Every Mac on Arm has it.
#endif
  return sets;
}

std::atomic<Isa> active{supported().back()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

std::string isa_name() { return kNames[static_cast<int>(active_isa())]; }

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (Isa set : supported()) names.push_back(kNames[static_cast<int>(set)]);
  return names;
}

void set_isa(const std::string& name) {
  for (Isa set : supported()) {
    if (name == kNames[static_cast<int>(set)]) return active.store(set);
  }
  throw std::invalid_argument("this CPU has no instruction set " + name);
}

}  // namespace dualcast
