// An int8 or int4 weight as kernels receive it.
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
  }

  // Of a tile's outputs, at depth k.
  const Word* words(Index tile, Index k) const {
    return codes.at(tile).as<Word>() + k * bits / 32 * kTileOutputs;
  }

  const Tensor &codes, &scales;
  const Index tiles, chunks, bits, group;
};

constexpr Parameter kIntCodes{"codes", "TCWL", kOnlyInt32 | kDense};
constexpr Parameter kIntScales{"scales", "TGL", kFloats | kDense};

}  // namespace boostr
