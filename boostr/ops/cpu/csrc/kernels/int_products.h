// The two ways through an integer weight, which give the same bits. For a few rows of x, each chunk
// is unpacked in registers as it streams in from memory. For many, a panel is unpacked once into
// L1, and the rows cross it.
#pragma once

#include "kernels/int_weight.h"
#include "simd/rounding.h"

namespace boostr {

constexpr int kStreams = 2;  // tiles that a thread reads side by side
// A panel's width in vectors, and the most rows that cross it at a time, as the registers allow.
constexpr int kPanelVectors = kRegisters == 16 ? 2 : kLanes == 16 ? 3 : 4;
constexpr int kPanelRows = kRegisters == 16 ? 5 : 6, kPanelOutputs = kPanelVectors * kLanes;
constexpr Index kTotalsPitch = spread(192);  // a constant, so that addressing takes no registers

// Calls `visit(c, block, chunk, floats)` for each chunk c of a stage: its block's offset in words,
// its place in that block, and its group's offset in bytes.
template <class F, class Visit>
BOOSTR_INLINE void each_chunk(const IntWeight& weight, Index stage, Visit visit) {
  constexpr Index kBlockWords = F::kWords * kTileOutputs;
  if constexpr (F::kSize > kChunk) {
    const Index floats = weight.group_offset<F>(stage);
    BOOSTR_UNROLL
    for (int c = 0; c < kStageChunks; ++c) visit(c, stage * kBlockWords, c, floats);
  } else {
    const Index first = stage * kStageChunks, each = weight.group / kChunk;
    const Index count = std::min<Index>(weight.chunks - first, kStageChunks);
    const Index pitch = weight.group_offset<F>(1);
    Index floats = (each == 1 ? first : first / each) * pitch,
          left = each == 1 ? 1 : each - first % each;
    for (int c = 0; c < count; ++c) {
      visit(c, (first + c) * kBlockWords, 0, floats);
      if (--left == 0) floats += pitch, left = each;
    }
  }
}

// Asks for the codes and floats that follow a chunk. Asking for the chunk's own lines in order,
// where they are not used in order, keeps the processor's prefetcher on the stream.
template <class F>
BOOSTR_INLINE void prefetch_after(const Word* block, int chunk, const char* group, Index lead) {
  const int first = chunk ? F::kHeader + chunk * F::kBits : 0;
  BOOSTR_UNROLL
  for (int w = first; w < F::kHeader + (chunk + 1) * F::kBits; ++w) {
    const auto line = reinterpret_cast<std::uintptr_t>(block + w * kTileOutputs);
    prefetch_stream(line + lead);
    if (F::kHeader || F::kBits % 4) prefetch(line);
  }
  if (chunk == 0) prefetch(reinterpret_cast<std::uintptr_t>(group) + 256);
}

// Adds x [stages, rows] times an even `count` of strips to totals [rows, count * kLanes]. A single
// row uses each word once, so its words are unpacked as they are needed.
template <class F, Method How, bool OneRow>
void stream_strips(const IntWeight& weight, const Strip* strips, Index count, const void* rounded,
                   Index rows, float* totals) {
  using C = Codes<F, How>;
  using P = typename C::P;
  constexpr int kAtOnce = kRegisters == 32 ? 2 : 1;  // strips whose unpacked words fit in registers
  // Bytes to prefetch ahead. With little arithmetic to a byte, the processor's own prefetcher keeps
  // up, and a long lead would disturb it. With more, it falls idle.
  const Index lead = (OneRow ? 1 : rows) * 64 <= F::kBits * kLanes ? 768 : 5120;
  const DType dtype = weight.scales.dtype;
  const auto* x = static_cast<const typename P::Rounded*>(rounded);
  for (Index stage = 0; stage * kStageChunks < weight.chunks; ++stage, x += rows) {
    for (Index s = 0; s < count; s += 2) {
      const Strip pair[] = {strips[s], strips[s + 1]};
      const Word* blocks[2];
      Factors groups[2];
      Vec row[] = {load(totals + s * kLanes), load(totals + (s + 1) * kLanes)};  // if it is alone
      each_chunk<F>(weight, stage, [&](int c, Index block, int chunk, Index floats) BOOSTR_LAMBDA {
        BOOSTR_UNROLL
        for (int v = 0; v < 2; ++v) {
          const char* group = pair[v].floats + floats;
          if (chunk == 0) {
            blocks[v] = pair[v].words + block, groups[v] = group_factors<F>(group, dtype);
            asm("" : "+r"(blocks[v]));  // or each line's address is computed on its own
          }
          if (v * kLanes % kTileOutputs == 0) prefetch_after<F>(blocks[v], chunk, group, lead);
        }
        if constexpr (OneRow) {
          const auto words = [&](int v, int w)
                                 BOOSTR_LAMBDA { return C::word(blocks[v], chunk, w); };
          const auto factors = [&](int v, int part) BOOSTR_LAMBDA {
            return C::factors(blocks[v], chunk, part, groups[v]);
          };
          add_chunk<P, 1, 2>(words, factors, x, c, {reinterpret_cast<float*>(row), 0});
        } else {
          for (int first = 0; first < 2; first += kAtOnce) {
            typename P::Unpacked unpacked[kAtOnce];
            BOOSTR_UNROLL
            for (int v = 0; v < kAtOnce; ++v) {
              C::unpack(blocks[first + v], chunk, groups[first + v], unpacked[v]);
            }
            float* own = totals + (s + first) * kLanes;
            for (Index r = 0; r < rows; ++r, own += kTotalsPitch) {
              add_chunk<P, 1, kAtOnce>(unpacked, x + r, c, {own, 0});
            }
          }
        }
      });
      if (OneRow) store(totals + s * kLanes, row[0]), store(totals + (s + 1) * kLanes, row[1]);
    }
  }
}

// Fills a panel [kStageChunks, kPanelVectors] with a stage of its strips.
template <class F, Method How>
void unpack_panel(const IntWeight& weight, const Strip* strips, Index stage, void* panel) {
  using C = Codes<F, How>;
  const DType dtype = weight.scales.dtype;
  for (int v = 0; v < kPanelVectors; ++v) {
    const Strip strip = strips[v];
    auto* to = static_cast<typename C::P::Unpacked*>(panel) + v;
    each_chunk<F>(weight, stage, [&](int c, Index block, int chunk, Index floats) BOOSTR_LAMBDA {
      typename C::P::Unpacked unpacked;
      C::unpack(strip.words + block, chunk, group_factors<F>(strip.floats + floats, dtype),
                unpacked);
      std::memcpy(to + c * kPanelVectors, &unpacked, sizeof unpacked);
    });
  }
}

// The codes of the next panel, which are asked for a few lines at a time during this one's
// products.
struct NextPanel {
  static constexpr int kTiles = ceil_div(kPanelOutputs, kTileOutputs);

  BOOSTR_INLINE void advance() {
    for (const std::uintptr_t stop = std::min(at + pace, end); at < stop; at += 64) {
      BOOSTR_UNROLL
      for (int t = 0; t < kTiles; ++t) prefetch_stream(at + t * pitch);
    }
  }

  // In a panel's last stage, the places that its next `rows` of outputs will be written to.
  BOOSTR_INLINE void advance_outputs(Index rows) {
    for (Index r = 0; r < rows && out_bytes; ++r, out += out_pitch) {
      for (std::uintptr_t byte = 0; byte < out_bytes; byte += 64) prefetch_stream(out + byte);
    }
  }

  std::uintptr_t at, end, pitch, pace;  // in bytes
  std::uintptr_t out = 0, out_pitch = 0, out_bytes = 0;
};

// A chunk's products by vector instructions.
template <class P>
struct VectorProducts {
  template <int Rows>
  static BOOSTR_INLINE void add(const typename P::Unpacked* panel, const typename P::Rounded* x,
                                Index c, Matrix totals) {
    add_chunk<P, Rows, kPanelVectors>(panel, x, c, totals);
  }
};

template <class P, class By, int Rows>
__attribute__((noinline)) void cross_panel(const typename P::Unpacked* panel, Index chunks,
                                           const typename P::Rounded* x, float* totals,
                                           NextPanel& next) {
  for (Index c = 0; c < chunks; ++c, panel += kPanelVectors) {
    next.advance();
    // The next rows and their totals are in L2.
    constexpr int kLines = ceil_div(Rows * sizeof *x, 64 * kStageChunks);
    BOOSTR_UNROLL
    for (int i = 0; i < kLines; ++i) {
      prefetch(reinterpret_cast<std::uintptr_t>(x + Rows) + 64 * (c * kLines + i));
    }
    BOOSTR_UNROLL
    for (int n = 0; n < kPanelOutputs; n += 16) {
      prefetch(reinterpret_cast<std::uintptr_t>(totals) + 4 * ((Rows + c) * kTotalsPitch + n));
    }
    By::template add<Rows>(panel, x, c, {totals, kTotalsPitch});
  }
}

// Adds x [rows] times a panel to totals [rows, kPanelOutputs].
template <class P, class By = VectorProducts<P>>
void multiply_panel(const void* panel, Index chunks, const void* rounded, Index rows, float* totals,
                    NextPanel next) {
  const Index runs = ceil_div(rows, kPanelRows);
  next.pace = round_up(ceil_div(next.end - next.at, runs * chunks), 64);
  for (Index run = 0, first = 0; run < runs; ++run) {
    const Index height = rows / runs + (run < rows % runs);  // at least kPanelRows - 2
    next.advance_outputs(height);
    with_constant<3>(height - (kPanelRows - 3), [&](auto more) {
      cross_panel<P, By, kPanelRows - 3 + more()>(
          static_cast<const typename P::Unpacked*>(panel), chunks,
          static_cast<const typename P::Rounded*>(rounded) + first, totals + first * kTotalsPitch,
          next);
    });
    first += height;
  }
}

// The functions for one format and method, so that the kernel around them is compiled once.
struct IntProducts {
  template <class F, Method How>
  static IntProducts of() {
    using C = Codes<F, How>;
    using P = typename C::P;
    constexpr Method kUnfolded = P::kFolds ? Method::kBytes : C::kMethod;  // one row never folds
    return {C::kRounding,
            sizeof(typename P::Rounded),
            round<P>,
            stream_strips<F, C::kMethod, false>,
            stream_strips<F, kUnfolded, true>,
            unpack_panel<F, C::kMethod>,
            multiply_panel<P>};
  }

  // A row of floats, padded with zeros to kLanes chunks, goes to stages that lie `pitch` apart.
  template <class P>
  static void round(const float* row, Index chunks, Rounding rounding, void* stages, Index pitch) {
    for (Index c = 0; c < chunks; c += kLanes) {
      round_chunks<P>(row + c * kChunk, rounding, c, chunks,
                      static_cast<typename P::Rounded*>(stages), pitch);
    }
  }

  Rounding rounding;
  Index stage_bytes;  // of a rounded row
  void (*round_row)(const float*, Index, Rounding, void*, Index);
  void (*stream)(const IntWeight&, const Strip*, Index, const void*, Index, float*);
  decltype(stream) stream_one;
  void (*unpack)(const IntWeight&, const Strip*, Index, void*);
  void (*multiply)(const void*, Index, const void*, Index, float*, NextPanel);
};

}  // namespace boostr
