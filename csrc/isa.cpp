#include "isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace dualcast {
namespace {

constexpr const char* kNames[] = {"portable", "avx2", "avx512"};

Isa widest() {
#ifdef DUALCAST_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
    return wide ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::portable;
}

std::atomic<Isa> active{widest()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

std::string isa_name() { return kNames[static_cast<int>(active_isa())]; }

std::vector<std::string> supported_isas() { return {kNames, kNames + static_cast<int>(widest()) + 1}; }

void set_isa(const std::string& name) {
  const auto names = supported_isas();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("this CPU has no instruction set " + name);
  active = static_cast<Isa>(found - names.begin());
}

}  // namespace dualcast
