// Gives a panel's products to the processor's matrix instructions, where it has any. The integer
// sums are the same, and so are the steps in floats, so an output keeps its bits.
#pragma once

#include "kernels/int_products.h"
#include "runtime/processor.h"

#if defined(BOOSTR_AMX) || defined(BOOSTR_EMULATED)
#include "kernels/int_amx.h"
#define BOOSTR_MATRIX_PRODUCTS AmxProducts
#elif defined(BOOSTR_I8MM)
#include "kernels/int_i8mm.h"
#define BOOSTR_MATRIX_PRODUCTS I8mmProducts
#endif

namespace boostr {

// Rounds a row, and transposes each stage's words so that `words[c]` is all of chunk c.
template <class P>
void round_by_chunks(const float* row, Index chunks, Rounding rounding, void* stages, Index pitch) {
  static_assert(P::kWords == kStageChunks);
  IntProducts::round<P>(row, chunks, rounding, stages, pitch);
  for (Index stage = 0; stage * kStageChunks < chunks; ++stage) {
    auto& words = static_cast<typename P::Rounded*>(stages)[stage * pitch].words;
    BOOSTR_UNROLL
    for (int c = 1; c < kStageChunks; ++c) {
      BOOSTR_UNROLL
      for (int w = 0; w < c; ++w) std::swap(words[c][w], words[w][c]);
    }
  }
}

// Takes the zero off a panel's levels, so that they are signed bytes and sums start from nothing.
template <class P, class By>
__attribute__((noinline)) void centre_panel(void* panel, Word zero) {
  const Bits minus_zero = Bits{} + (-zero & 255) * kFourBytes;
  for (int i = 0; i < kStageChunks * kPanelVectors; ++i) {
    Bits* words = static_cast<typename P::Unpacked*>(panel)[i].words;
    each<kQuads>([&](int q) { words[q] = add_bytes(words[q], minus_zero); });
    By::arrange(words);
  }
}

// Changes `products` if that pays for this many rows, which must be enough to cross a panel.
template <class F>
void use_matrix_instructions([[maybe_unused]] IntProducts& products, [[maybe_unused]] Index rows) {
#if defined(BOOSTR_MATRIX_PRODUCTS)
  using C = Codes<F, Method::kBytes>;
  using P = typename C::P;
  using By = BOOSTR_MATRIX_PRODUCTS<P>;
  if constexpr (By::kPays) {
    if (rows < By::kLeastRows || !matrix_instructions_allowed) return;
    products = IntProducts::of<F, Method::kBytes>();
    products.round_row = round_by_chunks<P>;
    products.unpack = [](const IntWeight& weight, const Strip* strips, Index stage, void* panel) {
      unpack_panel<F, Method::kBytes>(weight, strips, stage, panel);
      centre_panel<P, By>(panel, C::kRounding.zero);
    };
    products.multiply = By::multiply;
  }
#endif
}

}  // namespace boostr
