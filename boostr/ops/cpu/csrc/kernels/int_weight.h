// An int8, int4 or MXFP4 weight as kernels receive it.
#pragma once

#include "runtime/kernel.h"
#include "simd/codes.h"

namespace boostr {

struct IntWeight {
  // codes [tiles, chunks, bits, kTileOutputs] and scales [tiles, groups, kTileOutputs].
  IntWeight(const Tensor& codes, const Tensor& scales, double group_size, Index outputs,
            Index depth)
      : codes(codes),
        scales(scales),
        tiles(codes.size[0]),
        chunks(codes.size[1]),
        bits(codes.size[2]),
        group(group_size >= 1 && group_size < depth ? group_size : chunks * kChunk) {
    require(bits == 4 || bits == 8, "neither 4 nor 8 bits");
    require(codes.size[3] == kTileOutputs && codes.stride[2] == kTileOutputs &&
                (chunks == 1 || codes.stride[1] == bits * kTileOutputs) &&
                (scales.size[1] == 1 || scales.stride[1] == kTileOutputs),
            "a tile is not contiguous");
    require(tiles == ceil_div(outputs, kTileOutputs) && chunks == ceil_div(depth, kChunk) &&
                scales.size[1] == ceil_div(depth, group),
            "the codes and scales do not cover the weight");
    require(!is_mxfp4() || (bits == 4 && group == kChunk), "exponents, but not those of MXFP4");
  }

  bool is_mxfp4() const { return scales.dtype == kByte; }

  template <class Action>
  void with_levels(Action action) const {
    if (is_mxfp4()) return action(Mxfp4Levels{});
    bits == 4 ? action(EvenLevels<4>{}) : action(EvenLevels<8>{});
  }

  // What `lowest_code` must be multiplied by, for a vector's worth of outputs from n on.
  template <class Levels>
  BOOSTR_INLINE Vec steps(Index n, Index g) const {
    const Row own = scales.at(n / kTileOutputs, g).from(n % kTileOutputs);
    if constexpr (Levels::kHasExponents) return load(own.as<Exponent>()) * Levels::kUnit;
    return with_float_type(own.dtype, [&](auto type) { return load(own.as<decltype(type)>()); }) *
           Levels::kUnit;
  }

  // Of a tile's outputs, at depth k.
  const Word* words(Index tile, Index k) const {
    return codes.at(tile).as<Word>() + k * bits / 32 * kTileOutputs;
  }

  const Tensor &codes, &scales;
  const Index tiles, chunks, bits, group;
};

constexpr Parameter kIntCodes{"codes", "TCWL", kOnlyInt32 | kDense};
constexpr Parameter kIntScales{"scales", "TGL", kFloats | kBytes | kDense};

}  // namespace boostr
