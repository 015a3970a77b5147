// out [R, N] = narrow' wide, summed over many rows: the gradient of a LoRA factor.
//
// With so few outputs to a value, memory bounds it. So each thread reads its own rows of `wide`
// once and in order, where the general product would read them a few columns at a time.
#include <functional>
#include <numeric>

#include "runtime/kernel.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

class FactorGradient {
 public:
  explicit FactorGradient(Arguments& a)
      : out_(a.tensors[0]),
        narrow_(a.tensors[1]),
        wide_(a.tensors[2]),
        rank_(narrow_.width()),
        left_(take_matrix(a.local, kWords, rank_)),
        right_{a.local.take(kWords * kTileColumns), kTileColumns},
        sums_(take_matrix(a.shared, kMostParts * rank_, wide_.width())) {
    require(narrow_.dtype == wide_.dtype, "the factors differ in dtype");
  }

  Index cycles() const { return capped_product(wide_.size[0] * wide_.width(), rank_ + 8) / 16; }

  // The rows are cut into parts with sums of their own. Any further threads divide the columns.
  void run(Team& team) {
    const Index parts = std::gcd(Index{team.size}, kMostParts), across = team.size / parts;
    const Index part = team.rank / across, width = wide_.width();
    with_float_type(wide_.dtype, [&](auto type) {
      add<decltype(type)>(cut(wide_.size[0], part, parts),
                          cut(width, team.rank % across, across, kLanes), sums_.from(part * rank_));
    });
    team.barrier();
    const Range mine = team.share(width, kLanes);
    for (Index r = 0, count = mine.end - mine.begin; r < rank_; ++r) {
      float* total = sums_[r] + mine.begin;
      for (Index p = 1; p < parts; ++p) {
        map(total, count, std::plus<>(), total, sums_[p * rank_ + r] + mine.begin);
      }
      write(out_.at(r).from(mine.begin), count, total);
    }
  }

 private:
  static constexpr Index kWords = 32, kMostParts = 4, kRanks = kTileRows;

  template <class T>
  void add(Range rows, Range columns, Matrix sums) const {
    constexpr bool kPairs = Operand<T>::kPairs;
    constexpr Index kBlock = kWords << kPairs;  // rows
    const Index panels = ceil_div(columns.end - columns.begin, kTileColumns);
    for (Index r = 0; r < rank_; ++r) {
      map(sums[r] + columns.begin, columns.end - columns.begin, [] { return Vec{}; });
    }
    for (Index first = rows.begin; first < rows.end; first += kBlock) {
      const Range block{first, std::min(first + kBlock, rows.end)};
      const Index words = ceil_div(block.end - first, 1 << kPairs);
      stage<T>(narrow_, block, {0, rank_}, left_);
      for (Index p = 0; p < panels; ++p) {
        const Index n = columns.begin + p * kTileColumns;
        const Range own{n, std::min(n + kTileColumns, columns.end)};
        stage<T>(wide_, block, own, right_);
        const Range next = cut(std::min(kBlock, rows.end - block.end), p, panels);
        for (Index r = 0; r < rank_; r += kRanks) {
          const Range now = cut(next.end - next.begin, r / kRanks, ceil_div(rank_, kRanks));
          for (Index m = now.begin; m < now.end; ++m) {
            prefetch(wide_.at(block.end + next.begin + m).from(columns.begin),
                     columns.end - columns.begin);
          }
          multiply<kPairs>(Left::transposed(left_.from(0, r)), right_, std::min(kRanks, rank_ - r),
                           own.end - n, words, sums.from(r, n), {Keep::kAll});
        }
      }
    }
  }

  // Copies part of a matrix with dense rows, as floats or with two rows in each word.
  template <class T>
  static void stage(const Tensor& from, Range rows, Range columns, Matrix to) {
    const Index width = columns.end - columns.begin, pitch = from.stride[0];
    const T* row = from.at(rows.begin).as<T>() + columns.begin;
    constexpr int kInWord = 1 << Operand<T>::kPairs;
    for (Index m = rows.begin; m < rows.end;
         m += kInWord, row += kInWord * pitch, to = to.from(1)) {
      const auto put = [&](Index n, auto values) __attribute__((always_inline)) {
        const auto element = [&](int j) {
          return m + j < rows.end ? values(row + j * pitch + n) : Vec{};
        };
        store(to[0] + n, Operand<T>::across(0, element));
      };
      Index n = 0;
      for (; n + kLanes <= width; n += kLanes) put(n, [](const T* at) { return load(at); });
      if (n < width) put(n, [&](const T* at) { return load_some(at, width - n); });
    }
  }

  const Tensor &out_, &narrow_, &wide_;
  const Index rank_;
  const Matrix left_, right_, sums_;
};

const bool kFactorGradient =
    define_kernel<FactorGradient>("factor_gradient", {{"out", "RN", kFloats | kWritten},
                                                      {"narrow", "MR", kFloats | kDense},
                                                      {"wide", "MN", kFloats | kDense}});

}  // namespace
}  // namespace boostr
