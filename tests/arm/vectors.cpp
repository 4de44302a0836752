// The arithmetic on which every kernel's loops are built.
#include <cmath>
#include <cstring>

#include "arrays.h"
#include "isa.h"

#define DUALCAST_VECTOR_BYTES 16
#include "simd_math.h"

int main() {
  const Array<float> a("a"), b("b");
  const auto each = [&](const char* name, auto fn) {
    std::vector<float> results(a.values.size());
    for (size_t i = 0; i < results.size(); i += kLanes)
      store(&results[i], kLanes, fn(load(a.at(i)), load(b.at(i))));
    save(name, results);
  };
  each("fused", [](Floats x, Floats y) { return fmadd(x, y, splat(1)); });
  each("total", [](Floats, Floats y) { return splat(total(y)); });
  each("lesser", lesser);
  each("greater", greater);
  each("root", [](Floats, Floats y) { return rough_inverse_root(y); });
  each("exp", [](Floats, Floats y) { return exp_nonpositive(-y); });
}
