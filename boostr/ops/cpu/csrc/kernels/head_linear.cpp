// Products of each head with its own N rows of a weight [H * M, K]. S tokens, H heads.
//
// A head's weights are converted to fp32 a few lines at a time. A line is a row of a float or FP8
// weight, but a column of an integer one, since that is how the codes lie. A product then either
// takes dot products with the lines, or adds up multiples of them.
#include "kernels/int_weight.h"
#include "simd/dots.h"
#include "simd/float8.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

// Each format's `convert` puts some `lines` of a head's `rows` in `block`, and returns their place.

struct FloatLines {
  static constexpr bool kAreColumns = false;
  static constexpr Index kCount = 8;

  FloatLines(Arguments& a, Index outputs, Index width) : weight(a.tensors[2]) {
    require(weight.size[0] == outputs && weight.size[1] == width, "the weight has the wrong shape");
  }

  Matrix convert(Range rows, Range lines, Matrix block) const {
    for (Index i = lines.begin; i < lines.end; ++i) {
      prefetch_after(rows, i);
      read(weight.at(rows.begin + i), weight.width(), block[i - lines.begin]);
    }
    return block;
  }

  // The row that takes this one's place in the next block.
  void prefetch_after(Range rows, Index line) const {
    const Index next = rows.begin + line + kCount;
    if (next < rows.end) prefetch(weight.at(next), weight.width());
  }

  const Tensor& weight;
};

struct Fp8Lines : FloatLines {
  Fp8Lines(Arguments& a, Index outputs, Index width)
      : FloatLines(a, outputs, width), scales(a.tensors[3], a.scalars + 3, outputs, width) {}

  Matrix convert(Range rows, Range lines, Matrix block) const {
    for (Index i = lines.begin; i < lines.end; ++i) {
      prefetch_after(rows, i);
      float* to = block[i - lines.begin];
      convert_row(weight.at(rows.begin + i).as<E4M3>(), weight.width(), to);
      scales.apply(rows.begin + i, to);
    }
    return block;
  }

  const BlockScales scales;
};

struct IntLines {
  static constexpr bool kAreColumns = true;
  static constexpr Index kCount = kChunk;

  IntLines(Arguments& a, Index outputs, Index width)
      : weight(a.tensors[2], a.tensors[3], a.scalars + 3, outputs, width) {}

  // Whole vectors are converted, so the head's first row may lie a little way into the block.
  Matrix convert(Range rows, Range lines, Matrix block) const {
    weight.dequantize({rows.begin - rows.begin % kLanes, rows.end}, lines.begin / kChunk, block);
    return block.from(0, rows.begin % kLanes);
  }

  // For one token, storing the converted weights would take longer than using them. So for int4
  // and int8 in whole tiles, this multiplies in registers instead, and returns true.
  bool project_one(Range rows, Index width, bool transposed, const float* x, float* out,
                   float* scratch) const {
    if (rows.begin % kTileOutputs || rows.end % kTileOutputs) return false;
    if (width % kChunk || weight.group % kChunk || weight.format > 1) return false;
    with_constant<2>(weight.format + 1, [&](auto n) {
      constexpr int kWidth = 4 * n();
      transposed ? sum_rows<kWidth>(rows, x, out, scratch) : sum_columns<kWidth>(rows, x, out);
    });
    return true;
  }

  template <int Width>
  void sum_columns(Range rows, const float* x, float* out) const {
    constexpr int kInWord = 32 / Width;
    for (Index n = rows.begin; n < rows.end; n += kLanes) {
      const Word* words = weight.strip(n).words;
      Vec total{};
      for (Index g = 0, k = 0; k < weight.chunks * kChunk; ++g) {
        Vec sums[4] = {};
        const Index end = std::min(k + weight.group, weight.chunks * kChunk);
        for (; k < end; k += kInWord, words += kTileOutputs) {
          const Bits word = fetch(words);
          each<kInWord>([&](int i) {
            sums[i % 4] = madd(code<Width>(word, i), splat(x[k + i]), sums[i % 4]);
          });
        }
        total = madd(sums[0] + sums[1] + (sums[2] + sums[3]), scales(n, g), total);
      }
      store(out + n - rows.begin, total);
    }
  }

  template <int Width>
  void sum_rows(Range rows, const float* x, float* out, float* scaled) const {
    constexpr int kInWord = 32 / Width, kAtOnce = std::min(kInWord, kLanes);
    const Index count = rows.end - rows.begin, pitch = weight.codes.stride[0];
    for (Index g = 0, k = 0; k < weight.chunks * kChunk; ++g) {
      for (Index n = 0; n < count; n += kLanes) {
        store(scaled + n, load(x + n) * scales(rows.begin + n, g));
      }
      const Index end = std::min(k + weight.group, weight.chunks * kChunk);
      for (; k < end; k += kInWord) {
        const Word* words = weight.strip(rows.begin).words + k / kInWord * kTileOutputs;
        Vec sums[kInWord] = {};
        for (Index n = 0; n < count; n += kLanes) {
          const Bits word = fetch(words + n / kTileOutputs * pitch + n % kTileOutputs);
          each<kInWord>(
              [&](int i) { sums[i] = madd(code<Width>(word, i), load(scaled + n), sums[i]); });
        }
        each<kInWord / kAtOnce>([&](int part) {
          const Vec totals = lane_sums<kAtOnce>(sums + part * kAtOnce);
          std::memcpy(out + k + part * kAtOnce, &totals, kAtOnce * sizeof(float));
        });
      }
    }
  }

  // Loads a vector of words, and prefetches further along their tile.
  static BOOSTR_INLINE Bits fetch(const Word* words) {
    prefetch(reinterpret_cast<std::uintptr_t>(words) + 1024);
    return load_raw<Bits>(words);
  }

  // Code i of each word. Flipping a code's top bit makes it signed, and shifts extend that sign.
  template <int Width>
  static BOOSTR_INLINE Vec code(Bits word, int i) {
    const Bits flipped = word ^ (Width == 4 ? 0x88888888u : 0x80808080u);
    return __builtin_convertvector((Ints)(flipped << (32 - Width * (i + 1))) >> (32 - Width), Vec);
  }

  BOOSTR_INLINE Vec scales(Index n, Index g) const {
    const char* group = weight.strip(n).floats + weight.group_offset<Int8>(g);
    return group_factors<Int8>(group, weight.scales.dtype).scale;
  }

  const IntWeight weight;
};

// The scalars: the weight's row count, a head's first row, transposed or not, and the format's own.
template <class Lines>
class HeadLinear {
 public:
  explicit HeadLinear(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        transposed_(a.scalars[2] != 0),
        outputs_(a.scalars[0] >= 1 && a.scalars[0] < 0x1p44 ? a.scalars[0] : 0),
        first_(a.scalars[1] >= 0 && a.scalars[1] < outputs_ ? a.scalars[1] : outputs_),
        rows_((transposed_ ? x_ : out_).width()),
        width_((transposed_ ? out_ : x_).width()),
        length_(Lines::kAreColumns ? rows_ : width_),
        tokens_(std::min(x_.size[0], kMostTokens)),
        lines_(a, outputs_, width_),
        block_(take_matrix(a.local, Lines::kCount, length_ + 2 * kTileOutputs)),
        inputs_(take_matrix(a.local, tokens_, x_.width())),
        sums_(take_matrix(a.local, tokens_, out_.width())) {
    require(outputs_ % x_.size[1] == 0 && first_ + rows_ <= outputs_ / x_.size[1],
            "rows outside a head's");
  }

  Index cycles() const { return capped_product(x_.rows() * x_.width(), out_.width()) / 4; }

  void run(Team& team) {
    const Index heads = x_.size[1], parts = ceil_div(x_.size[0], kMostTokens);
    team.for_each(heads * parts,
                  [&](Index task) { project(task / parts, cut(x_.size[0], task % parts, parts)); });
  }

 private:
  static constexpr Index kMostTokens = 64;  // that share one conversion of the weights
  static constexpr Index kFewTokens = 32;

  void project(Index head, Range tokens) const {
    const Index count = tokens.end - tokens.begin, first = outputs_ / x_.size[1] * head + first_;
    for (Index t = 0; t < count; ++t) read(x_.at(tokens.begin + t, head), x_.width(), inputs_[t]);
    multiply_head({first, first + rows_}, count);
    for (Index t = 0; t < count; ++t) {
      write(out_.at(tokens.begin + t, head), out_.width(), sums_[t]);
    }
  }

  // From `count` rows of inputs_ to those of sums_.
  void multiply_head(Range rows, Index count) const {
    if constexpr (Lines::kAreColumns) {
      // Up to kFewTokens, a token's result must not depend on how many others there are.
      const auto project_one = [&](Index t) {
        return lines_.project_one(rows, width_, transposed_, inputs_[t], sums_[t], block_[0]);
      };
      if (count <= kFewTokens && project_one(0)) {
        for (Index t = 1; t < count; ++t) project_one(t);
        return;
      }
    }
    const Index total = Lines::kAreColumns ? width_ : rows_;
    for (Index line = 0; line < total; line += Lines::kCount) {
      const Index size = std::min(Lines::kCount, total - line);
      const Matrix block = lines_.convert(rows, {line, line + size}, block_);
      if (transposed_ == Lines::kAreColumns) {
        dot_lines(block, size, count, sums_.from(0, line));
      } else {
        const Keep keep{line ? Keep::kAll : Keep::kNothing};
        multiply(Left::plain(inputs_.from(0, line)), block, count, length_, size, sums_, keep);
      }
    }
  }

  void dot_lines(Matrix block, Index size, Index count, Matrix sums) const {
    InCache ahead;
    with_tile_rows(count, [&](auto rows) {
      const Index whole = size / rows() * rows();
      dots<rows()>(block.data, {rows() * block.pitch, block.pitch}, whole / rows(), length_,
                   inputs_, count, sums, {rows(), 1}, ahead);
      dots<1>(block[whole], {block.pitch, 0}, size - whole, length_, inputs_, count,
              sums.from(0, whole), {1, 1}, ahead);
    });
  }

  // A `Lookahead` for scratch, which needs no prefetching.
  struct InCache {
    template <int>
    Index pace() const {
      return 0;
    }
    template <int>
    void turn(Index) {}
  };

  const Tensor &out_, &x_;
  const bool transposed_;
  const Index outputs_, first_, rows_, width_, length_ /* of a line */, tokens_;
  const Lines lines_;
  const Matrix block_, inputs_, sums_;
};

template <class Lines>
bool define_head_linear(const char* name, std::vector<Parameter> weight, int scalars) {
  weight.insert(weight.begin(), {{"out", "SHO", kFloats | kWritten}, {"x", "SHI", kFloats}});
  return define_kernel<HeadLinear<Lines>>(name, std::move(weight), 3 + scalars);
}

const bool kHeadLinear[] = {
    define_head_linear<FloatLines>("head_linear", {{"weight", "NK", kFloats | kDense}}, 0),
    define_head_linear<IntLines>("int_head_linear", {kIntCodes, kIntScales}, 2),
    define_head_linear<Fp8Lines>(
        "fp8_head_linear", {{"weight", "NK", kBytes | kDense}, {"scale", "RC", kOnlyFloat32}}, 2),
};

}  // namespace
}  // namespace boostr
