// Writing to the eight-bit cache, and attention for a few queries over it.
#include "kernels/attention_decode.h"

namespace boostr {
namespace {

class WriteInt8Cache {
 public:
  explicit WriteInt8Cache(Arguments& a)
      : cache_(a.tensors[0]),
        scales_(a.tensors[1]),
        new_(a.tensors[2]),
        slots_(a.tensors[3]),
        staged_(a.local.take(padded(new_.width()))),
        codes_(a.local.take<char>(padded(new_.width()) + kLanes)) {}

  Index cycles() const { return new_.rows() * new_.width() * 2; }

  void run(Team& team) {
    const Index heads = new_.size[1], length = new_.size[2], width = new_.width();
    const Range mine = team.share(new_.rows());
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads / length, s = i / heads % length, g = i % heads;
      const Index slot = slots_.at(b).integer(s);
      if (slot < -1 || slot >= cache_.size[2]) {
        team.fail("write_int8_cache: a slot lies outside the cache");
      } else if (slot >= 0) {
        read(new_.at(b, g, s), width, staged_);
        *scales_.at(b, g, slot).as<float>() = round(width);
        std::memcpy(cache_.at(b, g, slot).data, codes_, width);
      }
    }
  }

 private:
  // Turns staged_ into codes_, and returns their scale.
  float round(Index width) const {
    hadamard(staged_, width);
    const float step = largest_magnitude(staged_, width) * (1.0f / 127);
    for (Index i = 0; i < width; i += kLanes) {
      Vec x = load(staged_ + i) / step;
      x = x - x == 0 ? at_most(at_least(x, splat(-127)), splat(127)) : Vec{};  // 0 unless finite
      store_bytes(codes_ + i, (Bits)(x + kRounder), Bits{});
    }
    return step / hadamard_size(width);
  }

  const Tensor &cache_, &scales_, &new_, &slots_;
  float* const staged_;
  char* const codes_;
};

// The queries and the weights are rounded to 16-bit integers, whose products with the codes take
// half the instructions of floats. For fp32, what that rounding leaves becomes a second such row.
class Int8Decode : public AttentionDecode {
 public:
  explicit Int8Decode(Arguments& a)
      : AttentionDecode(a),
        parts_(q_.dtype == kFloat32 ? 2 : 1),
        rows_(columns_ * parts_),
        pitch_(round_up(std::max(width_, value_width_), kStep)),
        prepared_{{a.local.take(rows_ * pitch_ / 2), pitch_ / 2}, a.local.take(rows_)},
        weights_{{a.local.take(rows_ * kBlock / 2), kBlock / 2}, a.local.take(rows_)},
        products_{a.local.take(rows_ * kBlock), kBlock},
        staged_(a.local.take(std::max(pitch_, kBlock))),
        staged_codes_(a.local.take<char>(kBlock * pitch_)) {}

 private:
  static constexpr Index kStep = 4 * kLanes;        // codes in a vector
  static constexpr int kSums = kRegisters * 3 / 4;  // that a tile holds in registers

  // Row r stands for its shorts times units[r].
  struct ShortRows {
    Matrix words;
    float* units;
  };

  struct Codes {
    const char* data;
    Index pitch;
  };

  struct SwappedMiddles {
    static constexpr int lane(int i) { return i % 4 == 1 ? i + 1 : i % 4 == 2 ? i - 1 : i; }
  };

  // Of each lane's four codes, the first and third as shorts, and the second and fourth.
  static BOOSTR_INLINE Bits even(Bits codes) { return odd((Bits)((ShortBits)codes << 8)); }
  static BOOSTR_INLINE Bits odd(Bits codes) { return (Bits)((Shorts)codes >> 8); }
  static BOOSTR_INLINE Bits word(const float* at) { return Bits{} + load_raw<std::uint32_t>(at); }
  static BOOSTR_INLINE Vec as_floats(Bits sums) { return __builtin_convertvector((Ints)sums, Vec); }

  // Rounds `count` floats, an even number of vectors, to a column's rows of shorts up to `limit`.
  void round_to_shorts(float* x, Index count, float limit, ShortRows to, Index column) const {
    float unit = largest_magnitude(x, count) / limit, factor = unit > 0 ? 1 / unit : 0;
    for (Index r = column * parts_; r < (column + 1) * parts_; ++r, unit /= limit, factor = limit) {
      const auto rounded = [&](Index i) {
        const Vec exact = load(x + i) * factor, whole = exact + kRounder;
        if (parts_ > 1) store(x + i, exact - (whole - kRounder));
        return (Bits)whole & 0xffffu;
      };
      for (Index i = 0; i < count; i += 2 * kLanes) {
        store_narrowed(to.words[r] + i / 2, rounded(i), rounded(i + kLanes));
      }
      to.units[r] = unit;
    }
  }

  // The products read whole vectors of codes and of keys, and multiply the excess by zero. A block
  // whose excess would lie outside the tensor is copied.
  Codes codes_of(const Tensor& tensor, const Block& block) const {
    const Codes codes{tensor.at(block.b, block.g, block.first).data, tensor.stride[2]};
    const Index reach = (padded(block.count) - 1) * codes.pitch + round_up(tensor.width(), kStep);
    if (codes.data - tensor.data + reach <= tensor.extent()) return codes;
    for (Index t = 0; t < block.count; ++t) {
      std::memcpy(staged_codes_ + t * pitch_, codes.data + t * codes.pitch, tensor.width());
    }
    return {staged_codes_, pitch_};
  }

  // Fills staged_ with a block's scales, and asks for those of the next.
  void read_scales(const Tensor& scales, const Block& block) const {
    const Row row = scales.at(block.b, block.g).from(block.first);
    read(row, block.count, staged_);
    std::fill(staged_ + padded(block.count), staged_ + round_up(block.count, kChunk), 0.0f);
    prefetch(row.from(block.count), block.count);
  }

  template <int MostRows, class Tile>
  void in_tiles(Lookahead<2>& ahead, Tile tile) const {
    const Index rows = columns_ * parts_;
    ahead.passes = ceil_div(rows, MostRows);
    for (Index left = ahead.passes, row = 0; left > 0; --left) {
      const Index height = (rows - row) / left;
      with_constant<MostRows>(height, [&](auto constant) { tile(constant, row); });
      row += height;
    }
  }

  void prepare(Index column, Row query) override {
    const Index count = round_up(width_, kStep);
    read_query(query, staged_);
    std::fill(staged_ + width_, staged_ + count, 0.0f);
    map(staged_, count, [](Vec x) { return shuffle<SwappedMiddles>(x, x); }, staged_);
    const Index limit = std::clamp<Index>(0x7fffffff / 128 / width_, 1, 0x7fff);  // no overflow
    round_to_shorts(staged_, count, limit, prepared_, column);
  }

  void score(const Block& block, Lookahead<2>& ahead) override {
    const Codes keys = codes_of(k_, block);
    in_tiles<kSums / 3>(ahead, [&](auto height, Index row) {
      score_tile<height()>(keys, block.count, row, ahead);
    });
    read_scales(k_scales_, block);
    for (Index c = 0; c < columns_; ++c) {
      const Index first = c * parts_, last = first + parts_ - 1;
      const Vec high = splat(prepared_.units[first]);
      const Vec low = splat(parts_ > 1 ? prepared_.units[last] : 0);
      map(
          scores_[c], block.count, [=](Vec a, Vec b, Vec s) { return madd(a, high, b * low) * s; },
          products_[first], products_[last], staged_);
    }
  }

  // The keys are transposed, so that each lane sums for one key and nothing is summed across lanes.
  template <int Height>
  __attribute__((noinline)) void score_tile(Codes keys, Index count, Index row,
                                            Lookahead<2>& shared_ahead) const {
    Lookahead<2> ahead = shared_ahead;
    const Index pace = ahead.pace<2 * kStep>(), width = width_;
    const Matrix queries = prepared_.words.from(row), out = products_.from(row);
    for (Index t = 0; t < count; t += kLanes) {
      Bits evens[Height] = {}, spare[Height] = {};
      Bits* odds = Height < 4 ? spare : evens;  // with fewer sums, each product would wait
      for (Index d = 0; d < width; d += kStep) {
        Vec square[kLanes];
        each<kLanes>(
            [&](int i) { square[i] = load_raw<Vec>(keys.data + (t + i) * keys.pitch + d); });
        transpose(square);
        BOOSTR_UNROLL
        for (int w = 0; w < kLanes; ++w) {
          if (w % 2 == 0) ahead.turn<2 * kStep>(pace);
          const Bits first = even((Bits)square[w]), second = odd((Bits)square[w]);
          BOOSTR_UNROLL
          for (int r = 0; r < Height; ++r) {
            const float* words = queries[r] + d / 2 + 2 * w;
            evens[r] = settled(madd_shorts(first, word(words), evens[r]));
            odds[r] = settled(madd_shorts(second, word(words + 1), odds[r]));
          }
        }
      }
      each<Height>([&](int r) { store(out[r] + t, as_floats(evens[r] + spare[r])); });
    }
    shared_ahead = ahead;
  }

  void mix(const Block& block, Matrix sums, Lookahead<2>& ahead) override {
    read_scales(v_scales_, block);
    const Index count = round_up(block.count, 2 * kLanes);
    for (Index c = 0; c < columns_; ++c) {
      map(scores_[c], count, [](Vec weight, Vec s) { return weight * s; }, scores_[c], staged_);
      round_to_shorts(scores_[c], count, 0x7fff, weights_, c);
    }
    const Codes values = codes_of(v_, block);
    in_tiles<kSums / 4>(ahead, [&](auto height, Index row) {
      mix_tile<height()>(values, block.count, row, sums, ahead);
    });
  }

  template <int Height>
  __attribute__((noinline)) void mix_tile(Codes values, Index count, Index row, Matrix sums,
                                          Lookahead<2>& shared_ahead) const {
    Lookahead<2> ahead = shared_ahead;
    const Index pace = ahead.pace<2 * kStep>();
    const Matrix weights = weights_.words.from(row);
    for (Index d = 0; d < value_width_; d += kStep) {
      Bits acc[Height][4] = {};  // lane l of [j] is for channel d + 4 * l + j
      for (Index t = 0; t < count; t += 2) {
        ahead.turn<2 * kStep>(pace);
        const char* from = values.data + t * values.pitch + d;
        const Bits a = load_raw<Bits>(from), b = load_raw<Bits>(from + values.pitch);
        const Bits low = (a & 0xffffu) | b << 16, high = a >> 16 | (b & 0xffff0000u);
        const Bits pairs[] = {even(low), odd(low), even(high), odd(high)};
        BOOSTR_UNROLL
        for (int r = 0; r < Height; ++r) {
          const Bits weight = word(weights[r] + t / 2);
          each<4>([&](int j) { acc[r][j] = settled(madd_shorts(pairs[j], weight, acc[r][j])); });
        }
      }
      BOOSTR_UNROLL
      for (int r = 0; r < Height; ++r) {
        add_in_order(as_floats(acc[r][0]), as_floats(acc[r][1]), as_floats(acc[r][2]),
                     as_floats(acc[r][3]), row + r, d, sums);
      }
    }
    shared_ahead = ahead;
  }

  // Interleaves four vectors, and adds them to a column's sums from channel `first` on.
  BOOSTR_INLINE void add_in_order(Vec a, Vec b, Vec c, Vec d, Index row, Index first,
                                  Matrix sums) const {
    const Vec ac[] = {shuffle<Interleaved<0>>(a, c), shuffle<Interleaved<1>>(a, c)};
    const Vec bd[] = {shuffle<Interleaved<0>>(b, d), shuffle<Interleaved<1>>(b, d)};
    float* to = sums[row >> (parts_ - 1)] + first;
    each<4>([&](int v) {
      if (first + v * kLanes >= value_width_) return;
      const Vec part = v % 2 ? shuffle<Interleaved<1>>(ac[v / 2], bd[v / 2])
                             : shuffle<Interleaved<0>>(ac[v / 2], bd[v / 2]);
      store(to + v * kLanes, madd(part, splat(weights_.units[row]), load(to + v * kLanes)));
    });
  }

  const Index parts_, rows_ /* at most */, pitch_;
  const ShortRows prepared_, weights_;
  const Matrix products_;
  float* const staged_;
  char* const staged_codes_;
};

const bool kWriteInt8Cache = define_kernel<WriteInt8Cache>(
    "write_int8_cache", {{"cache", "BGTD", kBytes | kDense | kWritten},
                         {"scales", "BGT", kOnlyFloat32 | kWritten},
                         {"new", "BGSD", kFloats},
                         {"slots", "BS", kIntegers}});
const bool kInt8Decode = define_kernel<WithScales<Int8Decode>>(
    "int8_attention_decode", WithScales<Int8Decode>::parameters(), 1);

}  // namespace
}  // namespace boostr
