// Arithmetic on the compiler's vector types, DUALCAST_VECTOR_BYTES wide. Each <part>_<set>.cpp includes this
// file in its own anonymous namespace and target region, and then the loops that are built on it.

using Floats = float __attribute__((vector_size(DUALCAST_VECTOR_BYTES)));
using Ints = decltype(Floats{} < Floats{});
constexpr int kLanes = sizeof(Floats) / sizeof(float);

// rough_inverse_root is good to 11 bits or more. Where `a` is NaN, lesser and greater give `b`.
#if DUALCAST_VECTOR_BYTES == 64
inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline float total(Floats x) { return _mm512_reduce_add_ps(x); }
inline Floats rough_inverse_root(Floats x) { return _mm512_rsqrt14_ps(x); }
inline Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
#elif DUALCAST_VECTOR_BYTES == 32
inline Floats splat(float x) { return _mm256_set1_ps(x); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline float total(Floats x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 quarter = half + _mm_movehl_ps(half, half);
  return quarter[0] + quarter[1];
}
inline Floats rough_inverse_root(Floats x) { return _mm256_rsqrt_ps(x); }
inline Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
#elif defined(DUALCAST_ARM)
inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats fmadd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline float total(Floats x) { return vaddvq_f32(x); }
inline Floats rough_inverse_root(Floats x) {
  const Floats y = vrsqrteq_f32(x);  // Only 8 bits, so one step of Newton's method follows.
  return y * vrsqrtsq_f32(x * y, y);
}
inline Floats lesser(Floats a, Floats b) { return vminnmq_f32(a, b); }
inline Floats greater(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
#else
inline Floats splat(float x) { return Floats{x, x, x, x}; }
inline Floats fmadd(Floats a, Floats b, Floats c) { return a * b + c; }
inline float total(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline Floats rough_inverse_root(Floats x) {
  return 1 / Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}
inline Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
inline Floats greater(Floats a, Floats b) { return a > b ? a : b; }
#endif

inline Floats load(const float* source) {
  Floats values;
  std::memcpy(&values, source, sizeof values);
  return values;
}

// The first `count` lanes from memory, and `fill` in the rest.
inline Floats load(const float* source, int64_t count, float fill) {
  if (count >= kLanes) return load(source);
  Floats values = splat(fill);
  std::memcpy(&values, source, count * sizeof(float));
  return values;
}

inline void store(float* target, int64_t count, Floats values) {
  if (count >= kLanes) {
    std::memcpy(target, &values, sizeof values);
  } else {
    std::memcpy(target, &values, count * sizeof(float));
  }
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2 and a Taylor series. Zero below e^-80, which keeps
// probabilities clear of the slow subnormal range.
inline Floats exp_nonpositive(Floats x) {
  constexpr float kFloor = -80, kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Floats bounded = greater(x, splat(kFloor));
  const Ints exponent = __builtin_convertvector(fmadd(bounded, splat(kLog2E), splat(-0.5f)), Ints);
  const Floats n = __builtin_convertvector(exponent, Floats);
  const Floats r = fmadd(n, splat(-kLn2Low), fmadd(n, splat(-kLn2High), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Floats series = splat(1.f / 5040);
  for (float term : kTaylor) series = fmadd(series, r, splat(term));
  return x < kFloor ? Floats{} : series * reinterpret_cast<Floats>((exponent + 127) << 23);
}
