// Brings both factors of a large product into scratch, from whichever way they lie.
#pragma once

#include "runtime/team.h"
#include "simd/matmul.h"

namespace boostr {

// A matrix [rows, depth] of T. What lies past its edges counts as zero.
template <class T>
class Factor {
 public:
  using Op = Operand<T>;
  static constexpr int kStepWords = Op::kParts * kLanes;

  explicit Factor(const Tensor& tensor)
      : tensor_(tensor),
        data_(tensor.at().as<T>()),
        rows_(tensor.rows()),
        depth_(tensor.width()),
        row_pitch_(tensor.stride[0]),
        depth_pitch_(tensor.stride[tensor.dims - 1]) {}

  // As the left factor: a row of words for each of `rows`. `to` has room for whole vectors of rows.
  void prepare(Range rows, Matrix to) const {
    if (tensor_.dims != 2 || depth_pitch_ == 1) {
      for (Index m = rows.begin; m < rows.end; ++m) {
        Op::prepare(tensor_.row(m), depth_, to[m - rows.begin]);
      }
      return;
    }
    for (Index k = 0; k < depth_; k += Op::kStep, to = to.from(0, kStepWords)) {
      for (Index m = rows.begin; m < rows.end; m += kLanes) {
        with_elements(m, k, [&](auto element) __attribute__((always_inline)) {
          BOOSTR_UNROLL
          for (int part = 0; part < kStepWords; part += kLanes) {
            Vec square[kLanes];
            BOOSTR_UNROLL
            for (int w = 0; w < kLanes; ++w) square[w] = Op::across(part + w, element);
            transpose(square);
            BOOSTR_UNROLL
            for (int i = 0; i < kLanes; ++i) store(to[m - rows.begin + i] + part, square[i]);
          }
        });
      }
    }
  }

  // As the right factor: `rows` become the columns of panels [words, kTileColumns], which start
  // `pitch` floats apart. `words` are whole steps.
  void pack(Range rows, Range words, float* panels, Index pitch) const {
    const Range depth{words.begin / kStepWords * Op::kStep,
                      std::min(words.end / kStepWords * Op::kStep, depth_)};
    const auto place = [&](Index row) {
      const Index n = row - rows.begin;
      return Matrix{panels + n / kTileColumns * pitch + n % kTileColumns, kTileColumns};
    };
    if (depth_pitch_ == 1) {
      for (Index row = rows.begin; row < rows.end; row += kLanes) turn(row, depth, place(row));
      return;
    }
    for (Index k = depth.begin, word = 0; k < depth.end; k += Op::kStep, word += kStepWords) {
      for (Index row = rows.begin; row < rows.end; row += kLanes) {
        const Matrix to = place(row).from(word);
        with_elements(row, k, [&](auto element) __attribute__((always_inline)) {
          BOOSTR_UNROLL
          for (int w = 0; w < kStepWords; ++w) store(to[w], Op::across(w, element));
        });
      }
    }
  }

 private:
  // Calls `action` with a function from j to element k + j of a vector's worth of rows.
  template <class Action>
  BOOSTR_INLINE void with_elements(Index row, Index k, Action action) const {
    const T* from = data_ + row * row_pitch_ + k * depth_pitch_;
    Index pitch = depth_pitch_;
    T staged[Op::kStep * kLanes];
    if (row_pitch_ != 1 || row + kLanes > rows_ || k + Op::kStep > depth_) {
      stage(from, rows_ - row, depth_ - k, staged);
      from = staged, pitch = kLanes;
    } else if (row * sizeof(T) % 64 == 0) {  // the next step, which no prefetcher would guess
      const auto next = reinterpret_cast<std::uintptr_t>(from) + Op::kStep * pitch * sizeof(T);
      for (Index j = 0; j < Op::kStep; ++j) prefetch(next + j * pitch * sizeof(T));
    }
    action([=](int j) __attribute__((always_inline)) { return load(from + j * pitch); });
  }

  __attribute__((noinline)) void stage(const T* from, Index rows, Index depth, T* to) const {
    for (Index j = 0; j < Op::kStep; ++j) {
      for (Index i = 0; i < kLanes; ++i) {
        *to++ = i < rows && j < depth ? from[i * row_pitch_ + j * depth_pitch_] : T{};
      }
    }
  }

  // Dense rows from `first` on become a vector's worth of columns.
  void turn(Index first, Range depth, Matrix to) const {
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = data_ + std::min(first + i, rows_ - 1) * row_pitch_;
    const Index next = kLanes * row_pitch_ * sizeof(T);  // bytes to the next call's rows
    const auto put = [&](auto step_of) __attribute__((always_inline)) {
      Vec square[kLanes];
      each<kLanes>([&](int i) { square[i] = Op::lanes(step_of(i)); });
      transpose(square);
      each<kLanes>([&](int i) {
        each<Op::kParts>([&](int p) { store(to[p * kLanes + i], Op::part(square[i], p)); });
      });
      to = to.from(kStepWords);
    };
    Index k = depth.begin;
    for (; k + Op::kStep <= depth.end; k += Op::kStep) {
      for (const T* row : rows) prefetch(reinterpret_cast<std::uintptr_t>(row + k) + next);
      put([&](int i) { return rows[i] + k; });
    }
    if (k < depth.end) {
      typename Op::Staged tails[kLanes];
      for (int i = 0; i < kLanes; ++i) tails[i].fill(rows[i] + k, depth.end - k);
      put([&](int i) { return tails[i].values; });
    }
  }

  const Tensor& tensor_;
  const T* const data_;
  const Index rows_, depth_, row_pitch_, depth_pitch_;
};

}  // namespace boostr
