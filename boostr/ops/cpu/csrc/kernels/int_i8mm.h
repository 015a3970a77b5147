// A panel's products by Arm's i8mm. One instruction multiplies 8 bytes of each of two rows by 8 of
// each of two outputs: twice the work of a dot product.
#pragma once

#include "kernels/int_products.h"

namespace boostr {

template <class P>
struct I8mmProducts {
  static constexpr bool kPays = true;
  static constexpr Index kLeastRows = 0;
  static constexpr auto multiply = multiply_panel<P, I8mmProducts>;

  // Two quads of four outputs become 8 bytes of outputs 0 and 1, then 8 of outputs 2 and 3.
  static BOOSTR_INLINE void arrange(Bits* words) {
    each<kQuads / 2>([&](int i) {
      const uint32x4_t first = words[2 * i], second = words[2 * i + 1];
      words[2 * i] = vzip1q_u32(first, second), words[2 * i + 1] = vzip2q_u32(first, second);
    });
  }

  // As add_chunk. An odd last row is paired with itself.
  template <int Rows>
  static BOOSTR_INLINE void add(const typename P::Unpacked* panel, const typename P::Rounded* x,
                                Index c, Matrix totals) {
    constexpr int kPairs = (Rows + 1) / 2, kSpanQuads = kQuads / P::kParts;
    BOOSTR_UNROLL
    for (int part = 0; part < P::kParts; ++part) {
      Bits inputs[kPairs][kSpanQuads / 2];
      BOOSTR_UNROLL
      for (int p = 0; p < kPairs; ++p) {
        each<kSpanQuads / 4>([&](int i) {
          const int w = part * kSpanQuads + 4 * i;
          const Bits upper = load_raw<Bits>(x[2 * p].words[c] + w);
          const Bits lower = load_raw<Bits>(x[std::min(2 * p + 1, Rows - 1)].words[c] + w);
          each<2>([&](int h) { inputs[p][2 * i + h] = halves(upper, lower, h); });
        });
      }
      BOOSTR_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        Bits sums[kPairs][2] = {};
        BOOSTR_UNROLL
        for (int w = 0; w < kSpanQuads; ++w) {
          const Bits levels = panel[v].words[part * kSpanQuads + w];
          each<kPairs>([&](int p) { madd_squares(inputs[p][w / 2], levels, sums[p][w % 2]); });
        }
        const Factors factors = panel[v].factors(part);
        BOOSTR_UNROLL
        for (int r = 0; r < Rows; ++r) {
          P::add_span(halves(sums[r / 2][0], sums[r / 2][1], r % 2), factors, x[r].steps[c],
                      x[r].sums[part][c], totals[r] + v * kLanes);
        }
      }
    }
    asm volatile("" ::: "memory");  // or the compiler keeps totals in registers too
  }

 private:
  // The first halves of a and b, or their second halves.
  static BOOSTR_INLINE Bits halves(Bits a, Bits b, int which) {
    const uint64x2_t first = (uint64x2_t)a, second = (uint64x2_t)b;
    return (Bits)(which ? vzip2q_u64(first, second) : vzip1q_u64(first, second));
  }

  // sums [2, 2] += a [2, 8] times the transpose of b [2, 8]. The factors are signed bytes. It is
  // assembly because the intrinsic needs every function that inlines it to be compiled for i8mm.
  static BOOSTR_INLINE void madd_squares(Bits a, Bits b, Bits& sums) {
    asm volatile(".arch_extension i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
                 : "+w"(sums)
                 : "w"(a), "w"(b));
  }
};

}  // namespace boostr
