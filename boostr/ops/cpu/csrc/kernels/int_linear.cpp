// A projection by an int8, int4 or MXFP4 weight, read where it lies. An output has the same bits
// however many rows and threads there are.
#include <functional>

#include "kernels/int_weight.h"

namespace boostr {
namespace {

class IntLinear {
 public:
  explicit IntLinear(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        bias_(a.tensors[4]),
        weight_(a.tensors[2], a.tensors[3], a.scalars[0], out_.width(), x_.width()),
        precise_(a.scalars[1] != 0),
        rows_(x_.rows()),
        slab_(cut_evenly(rows_, std::max(kSlabChunks / weight_.chunks, 8 * kMostRows))),
        height_(cut_evenly(slab_, kMostRows)),
        row_(a.local.take(weight_.chunks * kChunk)),
        biases_(a.local.take(kBlock * kTileOutputs)),
        scales_(take_matrix(a.local, kBlock, weight_.chunks * kTileOutputs)),
        sums_(take_matrix(a.local, kMostRows, kBlock * kTileOutputs)),
        rounded_((few() ? a.local : a.shared).take<PreciseInt8::Rounded>(slab_ * weight_.chunks)) {
    require(weight_.group % kChunk == 0, "a group is not whole chunks");
  }

  Index cycles() const { return capped_product(out_.width(), x_.width() * (rows_ + 4)) / 32; }

  void run(Team& team) {
    const auto project = [&](auto format) {
      few() ? stream<decltype(format)>(team) : sweep<decltype(format)>(team);
    };
    if (precise_ && weight_.bits == 8) return project(PreciseInt8{});
    weight_.with_levels([&](auto levels) { project(Codes<decltype(levels)>{}); });
  }

 private:
  static constexpr Index kMostSums = kRegisters == 32 ? 24 : 10;  // vectors
  static constexpr Index kMostRows = std::min<Index>(kMostSums / kVectorsPerTile, 6);
  static constexpr Index kBlock = 8;           // tiles whose codes stay in L2 while rows cross them
  static constexpr Index kSlabChunks = 32768;  // of x that are rounded at a time

  static constexpr Index most_tiles(Index rows) {
    return std::min<Index>(kMostSums / kVectorsPerTile / rows, 4);
  }

  static constexpr Index cut_evenly(Index count, Index most) {
    return ceil_div(count, ceil_div(count, most));
  }

  bool few() const { return rows_ <= 12; }

  // Memory bounds this. Each thread rounds x for itself, and follows a few long streams of codes.
  template <class Format>
  void stream(Team& team) {
    const Range mine = team.share(weight_.tiles);
    if (mine.begin == mine.end) return;
    const Index streams = most_tiles(height_), each = (mine.end - mine.begin) / streams;
    const Index lead = rows_ > height_ ? weight_.chunks * Format::kBits * 64 : 1024;  // bytes
    for (Index s = 0; s < streams; ++s) {
      const Index tile = mine.begin + s * each;
      prefetch(weight_.codes.at(tile), 128), prefetch(weight_.scales.at(tile), 128);
    }
    round<Format>({0, rows_}, {0, rows_});
    for (Index tile = mine.begin; tile < mine.begin + each; ++tile) {
      for (Index s = 0; s < streams && !scales_fit(); ++s) prefetch_scales(tile + s * each + 1);
      block<Format>({0, rows_}, tile, streams, each, lead);
    }
    if (const Index rest = mine.begin + streams * each; rest < mine.end) {
      block<Format>({0, rows_}, rest, mine.end - rest, 1, lead);
    }
  }

  // Arithmetic bounds this.
  template <class Format>
  void sweep(Team& team) {
    const Index tasks =
        std::min(round_up(ceil_div(weight_.tiles, kBlock), team.size), weight_.tiles);
    for (Index top = 0; top < rows_; top += slab_) {
      const Range slab{top, std::min(top + slab_, rows_)};
      const Range mine = team.share(slab.end - top, height_);
      round<Format>(slab, {top + mine.begin, top + mine.end});
      team.barrier();
      team.for_each(tasks, [&](Index task) {
        const Range tiles = cut(weight_.tiles, task, tasks);
        block<Format>(slab, tiles.begin, tiles.end - tiles.begin, 1, 512);
      });
    }
  }

  // Each run of `height_` rows lies as [chunks, rows].
  template <class Format>
  auto* run_at(Index row) const {
    return reinterpret_cast<typename Format::Rounded*>(rounded_) + row * weight_.chunks;
  }

  template <class Format>
  void round(Range slab, Range rows) const {
    std::fill(row_ + x_.width(), row_ + weight_.chunks * kChunk, 0.0f);
    for (Index first = rows.begin; first < rows.end; first += height_) {
      const Index height = std::min(height_, rows.end - first);
      for (Index r = 0; r < height; ++r) {
        read(x_.row(first + r), x_.width(), row_);
        auto* to = run_at<Format>(first - slab.begin) + r;
        for (Index c = 0; c < weight_.chunks; ++c) {
          Format::round(row_ + c * kChunk, to[c * height]);
        }
      }
    }
  }

  // Whether the product can read them where they lie, as it can those that boostr makes.
  bool scales_fit() const {
    return weight_.is_mxfp4() || (weight_.group == kChunk && weight_.scales.dtype == kFloat16);
  }

  void prefetch_scales(Index tile) const {
    if (tile >= weight_.tiles) return;
    prefetch(weight_.scales.at(tile), weight_.scales.size[1] * kTileOutputs);
  }

  // A scale for each chunk.
  void read_scales(Index tile, float* to) const {
    for (Index g = 0, k = 0; g < weight_.scales.size[1]; ++g) {
      float group[kTileOutputs];
      read(weight_.scales.at(tile, g), kTileOutputs, group);
      for (; k < std::min((g + 1) * weight_.group, x_.width()); k += kChunk, to += kTileOutputs) {
        std::memcpy(to, group, sizeof group);
      }
    }
  }

  // `count` tiles, `gap` apart, with all the rows of a slab.
  template <class Format>
  void block(Range slab, Index first, Index count, Index gap, Index lead) const {
    const Index together = gap == 1 ? count : 1;  // tiles that one write takes
    const auto outputs = [&](Index t) {
      const Index begin = (first + t * gap) * kTileOutputs;
      return Range{begin, std::min(begin + together * kTileOutputs, out_.width())};
    };
    Row scales = weight_.scales.at(first);
    Index scale_pitch = gap * weight_.scales.stride[0];
    if (!scales_fit()) {
      for (Index t = 0; t < count; ++t) read_scales(first + t * gap, scales_[t]);
      scales = {reinterpret_cast<char*>(scales_.data), kFloat32, 1}, scale_pitch = scales_.pitch;
    }
    for (Index t = 0; t < count && bias_; t += together) {
      const Range n = outputs(t);
      read(bias_.at().from(n.begin), n.end - n.begin, biases_ + t * kTileOutputs);
    }
    for (Index m = slab.begin; m < slab.end; m += height_) {
      const Index height = std::min(height_, slab.end - m);
      with_constant<kMostRows>(height, [&](auto rows) {
        constexpr int kRows = rows(), kMostTiles = most_tiles(kRows);
        for (Index t = 0; t < count; t += kMostTiles) {
          const Tiles tiles{weight_.words(first + t * gap, 0),
                            gap * weight_.codes.stride[0],
                            scales.from(t * scale_pitch),
                            scale_pitch,
                            weight_.chunks,
                            lead};
          with_constant<kMostTiles>(count - t, [&](auto some) {
            multiply_codes<Format, kRows, some()>(tiles, run_at<Format>(m - slab.begin),
                                                  sums_.from(0, t * kTileOutputs));
          });
        }
      });
      for (Index r = 0; r < height; ++r) {
        const Row target = out_.row(m + r);
        for (Index t = 0; t < count; t += together) {
          const Range n = outputs(t);
          float* sums = sums_[r] + t * kTileOutputs;
          if (bias_) map(sums, n.end - n.begin, std::plus<>(), sums, biases_ + t * kTileOutputs);
          write(target.from(n.begin), n.end - n.begin, sums);
        }
      }
    }
  }

  const Tensor &out_, &x_, &bias_;
  const IntWeight weight_;
  const bool precise_;
  const Index rows_, slab_, height_;
  float *row_, *biases_;
  Matrix scales_, sums_;
  void* rounded_;  // with room for the widest format
};

const bool kIntLinear = define_kernel<IntLinear>("int_linear",
                                                 {{"out", "*N", kFloats | kWritten},
                                                  {"x", "*K", kFloats},
                                                  kIntCodes,
                                                  kIntScales,
                                                  {"bias", "N", kFloats | kOptional}},
                                                 2);

}  // namespace
}  // namespace boostr
