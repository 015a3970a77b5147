// Moves a GGUF file's blocks into the tiles of an integer weight. See quant/blocks.py.
#include <cstring>

#include "runtime/kernel.h"
#include "simd/math.h"

namespace boostr {
namespace {

// Transposes the words of 16 rows' blocks, and their floats.
class TileBlocks {
 public:
  explicit TileBlocks(Arguments& a)
      : codes_(a.tensors[0]), scales_(a.tensors[1]), raw_(a.tensors[2]), words_(codes_.size[2]) {
    require(a.scalars[1] >= 0 && a.scalars[1] < kChanges, "unknown change of bits");
    change_ = static_cast<int>(a.scalars[1]);
    require(codes_.width() == kRows && codes_.size[0] == ceil_div(raw_.size[0], kRows),
            "the tiles do not cover the rows");
    require(words_ >= 4 && codes_.stride[2] == kRows, "too few words, or not adjacent");
    require(change_ != kPairNibbles || words_ == 4, "no block of 32 nibbles");
    floats_ = scales_.size[2] * size_of(scales_.dtype);
    const Index body = raw_.width() - floats_;
    require(body > 0 && ceil_div(body, 4) == words_, "the blocks have another size");
    const bool floats_last = a.scalars[0] != 0;
    const Index padding = 4 * words_ - body;
    first_float_ = floats_last ? body : 0;
    first_word_ = (floats_last ? 0 : floats_) - padding;
    require(first_word_ >= 0, "the padding starts before the block");
    first_mask_ = ~Word{0} << 8 * padding;
  }

  Index cycles() const { return codes_.rows() * kRows; }

  void run(Team& team) {
    const Range mine = team.share(codes_.size[0]);
    for (Index tile = mine.begin; tile < mine.end; ++tile) {
      // The rows past the weight's edge may hold any finite values, so they repeat its last.
      const char* rows[kRows];
      for (int r = 0; r < kRows; ++r) {
        rows[r] = raw_.at(std::min(tile * kRows + r, raw_.size[0] - 1)).data;
      }
      for (Index block = 0; block < codes_.size[1]; ++block) {
        Word* const out = codes_.at(tile, block).as<Word>();
        transpose(out, rows, block * raw_.stride[1] + first_word_);
        const bool finite = scales_.dtype == kByte ? move_floats<std::uint8_t>(tile, block, rows)
                                                   : move_floats<std::uint16_t>(tile, block, rows);
        if (!finite) team.fail("it holds a scale that is not finite");
      }
    }
  }

 private:
  using Word = std::uint32_t;
  using Four = Word __attribute__((vector_size(16)));
  static constexpr int kRows = 16;
  enum { kNone, kFlipSigns, kPairNibbles, kSpreadFifthBits, kChanges };  // as in quant/blocks.py

  // In squares of 4 rows by 4 words. The last square may overlap the one before.
  void transpose(Word* out, const char* const* rows, Index start) const {
    const Index words = words_;
    for (Index next = 0; next < words; next += 4) {
      const Index w = std::min(next, words - 4);
      each<kRows / 4>([&](int quarter) {
        Four in[4], columns[4];
        each<4>([&](int r) { in[r] = load_raw<Four>(rows[4 * quarter + r] + start + 4 * w); });
        each<4>([&](int i) { columns[i] = Four{in[0][i], in[1][i], in[2][i], in[3][i]}; });
        change_bits(columns, w == 0);
        each<4>([&](int i) { std::memcpy(out + (w + i) * kRows + 4 * quarter, columns + i, 16); });
      });
    }
  }

  BOOSTR_INLINE void change_bits(Four (&words)[4], bool are_first) const {
    if (are_first) words[0] &= first_mask_;
    if (change_ == kFlipSigns) {
      each<4>([&](int w) { words[w] ^= 0x80808080; });
    } else if (change_ == kPairNibbles) {
      // Byte i held values i and i + 16. It now holds values 2i and 2i + 1.
      const Four in[4] = {words[0], words[1], words[2], words[3]};
      each<4>([&](int w) {
        const int pair = w % 2 * 2, shift = w / 2 * 4;
        words[w] = low_nibbles(in[pair] >> shift) | low_nibbles(in[pair + 1] >> shift) << 16;
      });
    } else if (change_ == kSpreadFifthBits && are_first) {
      // Value i's bit moves from bit i of the first word to bit i / 4 of its byte i % 4.
      const Four in = words[0];
      words[0] = Four{};
      each<4>([&](int byte) {
        Four bits = in >> byte & 0x11111111;
        bits = (bits | bits >> 3) & 0x03030303;
        bits = (bits | bits >> 6) & 0x000F000F;
        words[0] |= ((bits | bits >> 12) & 0xFF) << 8 * byte;
      });
    }
  }

  // Gathers the low nibbles of four bytes into 16 bits.
  static Four low_nibbles(Four bytes) {
    bytes &= 0x0F0F0F0F;
    bytes = (bytes | bytes >> 4) & 0x00FF00FF;
    return (bytes | bytes >> 8) & 0xFFFF;
  }

  // Returns whether all are finite. Past the exponent 252, MXFP4's largest code overflows fp32.
  template <class Bits>
  bool move_floats(Index tile, Index block, const char* const* rows) const {
    Bits largest = 0;
    for (Index f = 0; f < scales_.size[2]; ++f) {
      Bits* const out = scales_.at(tile, block, f).as<Bits>();
      const Index offset = block * raw_.stride[1] + first_float_ + f * sizeof(Bits);
      each<kRows>([&](int r) {
        const Bits bits = out[r] = load_raw<Bits>(rows[r] + offset);
        largest = std::max<Bits>(largest, bits & 0x7FFF);
      });
    }
    return largest <= (sizeof(Bits) == 1 ? 252 : 0x7BFF);
  }

  const Tensor &codes_, &scales_, &raw_;
  const Index words_;
  Index floats_, first_float_, first_word_;  // in bytes
  Word first_mask_;  // a body that is not whole words is padded with zeros in front
  int change_;
};

// The scalars are whether a block ends with its floats, and how its bits change.
const bool kTileBlocks =
    define_kernel<TileBlocks>("tile_blocks",
                              {{"codes", "TCWL", kOnlyInt32 | kWritten | kDense},
                               {"scales", "TCFL", 1 << kFloat16 | kBytes | kWritten | kDense},
                               {"raw", "NCB", kBytes | kDense}},
                              2);

}  // namespace
}  // namespace boostr
