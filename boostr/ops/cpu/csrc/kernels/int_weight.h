// An integer weight as kernels receive it, in the layout that ops/integer.py describes.
#pragma once

#include "runtime/kernel.h"
#include "simd/formats.h"

namespace boostr {

// The words and floats of a vector's worth of outputs.
struct Strip {
  const Word* words;
  const char* floats;
};

struct IntWeight {
  // codes [tiles, blocks, words, kTileOutputs] and scales [tiles, floats, kTileOutputs]. `layout`
  // is the group size, then the format's index.
  IntWeight(const Tensor& codes, const Tensor& scales, const double* layout, Index outputs,
            Index depth)
      : codes(codes),
        scales(scales),
        tiles(codes.size[0]),
        chunks(ceil_div(depth, kChunk)),
        group(layout[0] >= 1 && layout[0] < depth ? layout[0] : chunks * kChunk),
        format(layout[1] >= 0 && layout[1] < kFormats ? layout[1] : -1),
        float_size(size_of(scales.dtype)) {
    require(format >= 0, "no such format");
    require(codes.size[3] == kTileOutputs && codes.stride[2] == kTileOutputs &&
                (codes.size[1] == 1 || codes.stride[1] == codes.size[2] * kTileOutputs) &&
                (scales.size[1] == 1 || scales.stride[1] == kTileOutputs),
            "a tile is not contiguous");
    with_format(format, [&](auto f) {
      require(tiles == ceil_div(outputs, kTileOutputs) && codes.size[2] == f.kWords &&
                  codes.size[1] == ceil_div(depth, f.kSize) &&
                  scales.size[1] == ceil_div(depth, group) * f.kFloats,
              "the codes and scales do not cover the weight");
      require(f.kHasExponents == (scales.dtype == kByte), "exponents go with MXFP4 alone");
      require((f.kSize == kChunk && !f.kHasExponents) || group == f.kSize,
              "a group is not a block");
      require(f.kSize == kChunk || scales.dtype == kFloat16, "a K-quant's scales are not fp16");
      block_size = f.kSize;
    });
  }

  // For the outputs from n on, a multiple of kLanes.
  BOOSTR_INLINE Strip strip(Index n) const {
    const Index tile = n / kTileOutputs, lane = n % kTileOutputs;
    return {reinterpret_cast<const Word*>(codes.data) + tile * codes.stride[0] + lane,
            scales.data + (tile * scales.stride[0] + lane) * float_size};
  }

  // Bytes from a strip's first floats to those of group g.
  template <class F>
  BOOSTR_INLINE Index group_offset(Index g) const {
    return g * F::kFloats * kTileOutputs * float_size;
  }

  // The values of one chunk of some `outputs`, which start at a multiple of kLanes. They fill whole
  // vectors of `to` [kChunk, outputs]: transposed, since that is how the codes lie.
  __attribute__((noinline)) void dequantize(Range outputs, Index chunk, Matrix to) const {
    with_format(format, [&](auto f) {
      for (Index n = outputs.begin; n < outputs.end; n += kLanes) {
        dequantize<decltype(f)>(strip(n), chunk, to.from(0, n - outputs.begin));
      }
    });
  }

  // Asks for the codes and the first floats of some columns of a tile.
  void prefetch_columns(Index tile, Range columns) const {
    const Index first = columns.begin / block_size, end = ceil_div(columns.end, block_size);
    prefetch(codes.at(tile, first), (end - first) * codes.size[2] * kTileOutputs);
    prefetch(scales.at(tile, columns.begin * scales.size[1] / (chunks * kChunk)), 4 * kTileOutputs);
  }

  const Tensor &codes, &scales;
  const Index tiles, chunks, group, format, float_size;
  Index block_size = 0;

 private:
  template <class F>
  void dequantize(Strip strip, Index chunk, Matrix to) const {
    constexpr unsigned kChunks = F::kSize / kChunk;
    const Word* block = strip.words + chunk / kChunks * F::kWords * kTileOutputs;
    const unsigned own = chunk % kChunks;
    const auto factors_at = [&](int k) BOOSTR_LAMBDA {
      const Index g = std::min((chunk * kChunk + k) / group, scales.size[1] / F::kFloats - 1);
      const Factors floats = group_factors<F>(strip.floats + group_offset<F>(g), scales.dtype);
      return sub_factors<F>(block, (own * kChunk + k) / F::kSpan, floats);
    };
    if (F::kSize == kChunk && group % kChunk) {
      for (int i = 0; i < kChunk; ++i) {
        const int k = place_of(i / 4, i % 4, F::kAlternates);
        store(to[k], values_of<F>(levels_of<F>(block, i / 4) >> i % 4 * 8 & 255u, factors_at(k)));
      }
      return;
    }
    for (int first = 0; first < kChunk; first += F::kSpan) {
      const Factors factors = factors_at(first);
      for (int q = first / 4; q < (first + F::kSpan) / 4; ++q) {
        const Bits levels = levels_of<F>(block, own * kQuads + q);
        each<4>([&](int b) {
          store(to[place_of(q, b, F::kAlternates)], values_of<F>(levels >> 8 * b & 255u, factors));
        });
      }
    }
  }
};

constexpr Parameter kIntCodes{"codes", "TCWL", kOnlyInt32 | kDense};
constexpr Parameter kIntScales{"scales", "TGL", kFloats | kBytes | kDense};

}  // namespace boostr
