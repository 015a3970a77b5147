// The vector type. Only this file, integers.h and the code for AMX and i8mm name instructions.
// Arithmetic, comparisons and shuffles come from the vector extensions of GCC and Clang, and so are
// the same for every width.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "runtime/tensor.h"

#if defined(BOOSTR_AVX512BF16)
#define BOOSTR_AVX512VNNI
#endif
#if defined(BOOSTR_AVX512VNNI)
#define BOOSTR_AVX512
#elif defined(BOOSTR_NEONDOT)
#define BOOSTR_NEON
#endif
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(BOOSTR_NEON)
#include <arm_neon.h>
#endif

#define BOOSTR_INLINE inline __attribute__((always_inline))
#if defined(BOOSTR_EMULATED) || defined(__SANITIZE_ADDRESS__)
#define BOOSTR_UNROLL  // in these builds for tests, unrolled loops take minutes to compile
#else
#define BOOSTR_UNROLL _Pragma("GCC unroll 32")
#endif

namespace boostr {

#if defined(BOOSTR_AVX512) || defined(BOOSTR_EMULATED)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(BOOSTR_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(BOOSTR_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

#if defined(BOOSTR_AVX512BF16) || defined(BOOSTR_EMULATED)
constexpr bool kHasPairProducts = true;  // one instruction multiplies and adds pairs of bf16
#else
constexpr bool kHasPairProducts = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

template <class V>
BOOSTR_INLINE V load_raw(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

BOOSTR_INLINE Vec splat(float x) { return x - Vec{}; }  // x - 0 is x, even for -0

// a * b + c.
BOOSTR_INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(BOOSTR_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(BOOSTR_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(BOOSTR_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// These give x where either is NaN.
BOOSTR_INLINE Vec at_least(Vec x, Vec low) {
#if defined(BOOSTR_AVX2)
  return _mm256_max_ps(low, x);
#else
  return low > x ? low : x;
#endif
}

BOOSTR_INLINE Vec at_most(Vec x, Vec high) {
#if defined(BOOSTR_AVX2)
  return _mm256_min_ps(high, x);
#else
  return high < x ? high : x;
#endif
}

// A lane can hold two bf16, the earlier in its low half.
BOOSTR_INLINE Vec first_of_pairs(Vec pairs) { return (Vec)((Bits)pairs << 16); }
BOOSTR_INLINE Vec second_of_pairs(Vec pairs) { return (Vec)((Bits)pairs & 0xffff0000u); }

// Rounds each value to the nearest bf16.
BOOSTR_INLINE Vec as_pairs(Vec first, Vec second) {
  return (Vec)(((Bits)first + 0x8000u) >> 16 | (((Bits)second + 0x8000u) & 0xffff0000u));
}

BOOSTR_INLINE Vec madd_pairs(Vec a, Vec b, Vec c) {
#if defined(BOOSTR_AVX512BF16)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  c = madd(second_of_pairs(a), second_of_pairs(b), c);
  return madd(first_of_pairs(a), first_of_pairs(b), c);
#endif
}

BOOSTR_INLINE Bits widen(Halves halves) {
#if defined(BOOSTR_AVX512)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(BOOSTR_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#elif defined(BOOSTR_NEON)
  return (Bits)vmovl_u16((uint16x4_t)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// Each lane must fit in 16 bits.
BOOSTR_INLINE Halves narrow(Bits bits) {
#if defined(BOOSTR_AVX2)
  const __m256i all = (__m256i)bits;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

// The low halves of the lanes of a, then those of b. Each lane must fit in 16 bits.
BOOSTR_INLINE void store_narrowed(void* to, Bits a, Bits b) {
#if defined(BOOSTR_AVX2)
  const __m256i both = _mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xd8);
#else
  const Halves both[] = {narrow(a), narrow(b)};
#endif
  std::memcpy(to, &both, sizeof both);
}

BOOSTR_INLINE Vec from_float16(Halves halves) {
#if defined(BOOSTR_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(BOOSTR_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(BOOSTR_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Bits all = widen(halves), size = all & 0x7fffu;
  const Bits normal = (size << 13) + ((127u - 15) << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  const Bits finite = size < 0x400u ? subnormal : normal;
  return (Vec)((size >= 0x7c00u ? normal | 0x7f800000u : finite) | (all & 0x8000u) << 16);
#endif
}

// Rounds to nearest, ties to even.
BOOSTR_INLINE Halves to_float16(Vec x) {
#if defined(BOOSTR_AVX512)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(BOOSTR_AVX2)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(BOOSTR_NEON)
  return (Halves)vcvt_f16_f32(x);
#else
  const Bits size = (Bits)x & 0x7fffffffu;
  const Bits normal = (size - ((127u - 15) << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) & 0x7ffu;  // the sum rounds at 2^-24
  const Bits beyond = size > 0x7f800000u ? Bits{} + 0x7e00u : Bits{} + 0x7c00u;
  const Bits finite = (Vec)size < 0x1p-14f ? subnormal : normal;
  return narrow(((Vec)size < 65536.0f ? finite : beyond) | ((Bits)x >> 16 & 0x8000u));
#endif
}

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, std::size_t... I>
BOOSTR_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
}

template <class Pick>
BOOSTR_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

// Asks for the cache line at an address, which need not be valid.
BOOSTR_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 3);
}

// The same, but only into L2, for weights that stream from memory. L2 can wait for more lines at
// once than L1 can, which gives Zen 4 an eighth more bandwidth.
BOOSTR_INLINE void prefetch_stream(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// While one lives, subnormal numbers count as zero. Decays and softmax weights pass through them
// on their way to nothing, and x86 processors can take a hundred cycles over each.
class FlushSubnormals {
#if defined(__x86_64__)
 public:
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
 public:
  FlushSubnormals() {}
#endif
};

// The opposite, whatever the caller has set.
class KeepSubnormals {
 public:
  KeepSubnormals() : saved_(mode()) {
    if (saved_ & kFlushes) set_mode(saved_ & ~kFlushes);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlushes) set_mode(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlushes = 0x8040;
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushes = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(std::uint64_t bits) { asm volatile("msr fpcr, %0" ::"r"(bits) : "memory"); }
#else
  static constexpr std::uint64_t kFlushes = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif
  const std::uint64_t saved_;
};

}  // namespace boostr
