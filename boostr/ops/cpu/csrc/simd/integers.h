// Products of small integers that lie side by side in the 32-bit lanes of a vector.
#pragma once

#include "simd/vec.h"

namespace boostr {

using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
using ShortBits = std::uint16_t __attribute__((vector_size(4 * kLanes)));

// The best that the processor does with bytes in one instruction.
enum class ByteProducts {
  kNone,
  kPairs,        // unsigned by signed, and two are summed in 16 bits
  kQuads,        // unsigned by signed, and four are summed in 32 bits
  kSignedQuads,  // the same, but both factors are signed
};

#if defined(BOOSTR_AVX512VNNI) || defined(BOOSTR_EMULATED)
constexpr ByteProducts kByteProducts = ByteProducts::kQuads;
#elif defined(BOOSTR_NEONDOT)
constexpr ByteProducts kByteProducts = ByteProducts::kSignedQuads;
#elif defined(BOOSTR_AVX512) || defined(BOOSTR_AVX2)
constexpr ByteProducts kByteProducts = ByteProducts::kPairs;
#else
constexpr ByteProducts kByteProducts = ByteProducts::kNone;
#endif

// sums + the products of each lane's two signed shorts.
BOOSTR_INLINE Bits madd_shorts(Bits a, Bits b, Bits sums) {
#if defined(BOOSTR_AVX512VNNI)
  return (Bits)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(BOOSTR_AVX512)
  return sums + (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(BOOSTR_AVX2)
  return sums + (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(BOOSTR_NEON)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sums + (Bits)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#elif defined(BOOSTR_PORTABLE) && defined(__SSE2__)
  return sums + (Bits)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](Bits v) { return (Bits)((Ints)(v << 16) >> 16); };
  return sums + low(a) * low(b) + (Bits)((Ints)a >> 16) * (Bits)((Ints)b >> 16);
#endif
}

// sums + the products of each lane's bytes, as kByteProducts says. a is the unsigned factor.
BOOSTR_INLINE Bits madd_bytes(Bits a, Bits b, Bits sums) {
#if defined(BOOSTR_AVX512VNNI)
  return (Bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(BOOSTR_AVX512)
  return (Bits)((ShortBits)sums + (ShortBits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b));
#elif defined(BOOSTR_AVX2)
  return (Bits)((ShortBits)sums + (ShortBits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b));
#elif defined(BOOSTR_NEONDOT)
  return (Bits)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b);
#else
  sums = madd_shorts(a & 0x00ff00ffu, (Bits)((Shorts)((ShortBits)b << 8) >> 8), sums);
  return madd_shorts(a >> 8 & 0x00ff00ffu, (Bits)((Shorts)b >> 8), sums);
#endif
}

BOOSTR_INLINE Bits add_bytes(Bits a, Bits b) {
  using Bytes = std::uint8_t __attribute__((vector_size(4 * kLanes)));
  return (Bits)((Bytes)a + (Bytes)b);
}

// Whether half of the vector units can add bytes but not multiply them, as in AMD's processors.
inline bool has_spare_adders() {
#if defined(BOOSTR_AVX512VNNI)
  static const bool is_amd = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
  return is_amd;
#else
  return true;  // so that the emulated build tests what such processors run
#endif
}

// Replaces each byte, which must be below 16, by its entry in a table of 16 bytes.
#if defined(BOOSTR_AVX512) || defined(BOOSTR_AVX2) || defined(BOOSTR_NEON)
BOOSTR_INLINE Bits look_up_bytes(const void* table, Bits bytes) {
#if defined(BOOSTR_AVX512)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load_raw<__m128i>(table));
  return (Bits)_mm512_shuffle_epi8(entries, (__m512i)bytes);
#elif defined(BOOSTR_AVX2)
  const __m256i entries = _mm256_broadcastsi128_si256(load_raw<__m128i>(table));
  return (Bits)_mm256_shuffle_epi8(entries, (__m256i)bytes);
#else
  return (Bits)vqtbl1q_u8(load_raw<uint8x16_t>(table), (uint8x16_t)bytes);
#endif
}
#else
inline __attribute__((noinline, pure)) Bits look_up_bytes(const void* table, Bits bytes) {
  std::uint8_t each[sizeof bytes];
  std::memcpy(each, &bytes, sizeof bytes);
  for (std::uint8_t& byte : each) byte = static_cast<const std::uint8_t*>(table)[byte];
  return load_raw<Bits>(each);
}
#endif

// A lane for each of a vector's worth of unsigned bytes.
BOOSTR_INLINE Bits load_bytes(const void* from) {
#if defined(BOOSTR_AVX512)
  return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, load_raw<__m128i>(from));
#elif defined(BOOSTR_AVX2)
  return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_raw<std::int64_t>(from)));
#else
  using Narrow = std::uint8_t __attribute__((vector_size(kLanes)));
  return widen(__builtin_convertvector(load_raw<Narrow>(from), Halves));
#endif
}

// The low bytes of the lanes of a, then those of b.
BOOSTR_INLINE void store_bytes(void* to, Bits a, Bits b) {
#if defined(BOOSTR_AVX512)
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)a));
  _mm_storeu_si128(static_cast<__m128i*>(to) + 1, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)b));
#elif defined(BOOSTR_AVX2)
  __m128i halves[2];
  store_narrowed(halves, a & 0xffu, b & 0xffu);
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm_packus_epi16(halves[0], halves[1]));
#else
  using Narrow = std::uint8_t __attribute__((vector_size(kLanes)));
  const Narrow both[] = {__builtin_convertvector(a, Narrow), __builtin_convertvector(b, Narrow)};
  std::memcpy(to, &both, sizeof both);
#endif
}

// A vector's worth of shorts, from signed bytes.
BOOSTR_INLINE Shorts load_widened(const void* from) {
#if defined(BOOSTR_AVX512)
  return (Shorts)_mm512_cvtepi8_epi16(load_raw<__m256i>(from));
#elif defined(BOOSTR_AVX2)
  return (Shorts)_mm256_cvtepi8_epi16(load_raw<__m128i>(from));
#elif defined(BOOSTR_NEON)
  return (Shorts)vmovl_s8(load_raw<int8x8_t>(from));
#else
  using Narrow = std::int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load_raw<Narrow>(from), Shorts);
#endif
}

// The first or the second half of the shorts.
BOOSTR_INLINE Halves half_of(ShortBits all, int which) {
#if defined(BOOSTR_AVX2)
  return (Halves)(which ? _mm256_extracti128_si256((__m256i)all, 1)
                        : _mm256_castsi256_si128((__m256i)all));
#else
  return load_raw<Halves>(reinterpret_cast<const char*>(&all) + which * sizeof(Halves));
#endif
}

// Makes the compiler finish a sum here. Integer sums are associative, and it would otherwise make
// all the products first and spill them.
BOOSTR_INLINE Bits settled(Bits sum) {
#if defined(BOOSTR_AVX512) || defined(BOOSTR_AVX2)
  asm volatile("" : "+v"(sum));
#elif defined(BOOSTR_NEON)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

}  // namespace boostr
