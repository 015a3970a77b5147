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
      : codes_(a.tensors[0]),
        scales_(a.tensors[1]),
        raw_(a.tensors[2]),
        moves_(a.tensors[3]),
        words_(codes_.size[2]),
        flip_(a.scalars[1] != 0 ? 0x80808080 : 0),
        staged_(a.local.take<Word>(words_ * kRows)) {
    require(moves_.width() == 4, "a move is not four numbers");
    require(codes_.width() == kRows && codes_.size[0] == ceil_div(raw_.size[0], kRows),
            "the tiles do not cover the rows");
    require(words_ >= 4 && codes_.stride[2] == kRows, "too few words, or not adjacent");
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
      // The rows past the weight's edge repeat its last, and their codes are then cleared.
      const char* rows[kRows];
      for (int r = 0; r < kRows; ++r) {
        rows[r] = raw_.at(std::min(tile * kRows + r, raw_.size[0] - 1)).data;
      }
      for (Index block = 0; block < codes_.size[1]; ++block) {
        transpose(staged_, rows, block * raw_.stride[1] + first_word_);
        Word* const out = codes_.at(tile, block).as<Word>();
        move_bits(out);
        for (Index r = raw_.size[0] - tile * kRows; r < kRows; ++r) {  // checksums see them too
          for (Index w = 0; w < words_; ++w) out[w * kRows + r] = 0;
        }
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

  // In squares of 4 rows by 4 words. The last square may overlap the one before.
  void transpose(Word* out, const char* const* rows, Index start) const {
    const Index words = words_;
    for (Index next = 0; next < words; next += 4) {
      const Index w = std::min(next, words - 4);
      each<kRows / 4>([&](int quarter) {
        Four in[4], columns[4];
        each<4>([&](int r) { in[r] = load_raw<Four>(rows[4 * quarter + r] + start + 4 * w); });
        each<4>([&](int i) { columns[i] = Four{in[0][i], in[1][i], in[2][i], in[3][i]}; });
        if (w == 0) columns[0] &= first_mask_;
        each<4>([&](int i) { std::memcpy(out + (w + i) * kRows + 4 * quarter, columns + i, 16); });
      });
    }
  }

  // The moves are sorted by the word that they fill. They end early at one that names no word.
  void move_bits(Word* out) const {
    const Index words = words_, pitch = moves_.stride[0];
    for (int lane = 0; lane < kRows; lane += kLanes) {
      const Index *move = moves_.at().as<Index>(), *end = move + moves_.size[0] * pitch;
      for (Index w = 0; w < words; ++w) {
        Bits word = Bits{} + flip_;
        for (; move < end && move[0] == w && move[1] >= 0 && move[1] < words; move += pitch) {
          const Bits in = load_raw<Bits>(staged_ + move[1] * kRows + lane);
          const int left = move[2] & 31;
          word ^= (in << left | in >> (-left & 31)) & static_cast<Word>(move[3]);
        }
        std::memcpy(out + w * kRows + lane, &word, sizeof word);
      }
    }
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

  const Tensor &codes_, &scales_, &raw_, &moves_;
  const Index words_;
  const Word flip_;
  Word* const staged_;
  Index floats_, first_float_, first_word_;  // in bytes
  Word first_mask_;  // a body that is not whole words is padded with zeros in front
};

// The scalars are whether a block ends with its floats, and whether its codes are signed bytes.
const bool kTileBlocks =
    define_kernel<TileBlocks>("tile_blocks",
                              {{"codes", "TCWL", kOnlyInt32 | kWritten | kDense},
                               {"scales", "TCFL", 1 << kFloat16 | kBytes | kWritten | kDense},
                               {"raw", "NCB", kBytes | kDense},
                               {"moves", "MX", kOnlyInt64 | kDense}},
                              2);

}  // namespace
}  // namespace boostr
