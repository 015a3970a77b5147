// A LoRA adapter inside a product with many rows: narrow = scale * x down', and then narrow up'.
#pragma once

#include "runtime/kernel.h"
#include "simd/packing.h"

namespace boostr {

constexpr Parameter kNarrow{"narrow", "*R", kFloats | kWritten | kOptional};
constexpr Tensor kNoAdapter[3] = {};

class LowRankTerm {
 public:
  // `adapter` is narrow [..., R], down [R, x's width] and up [outputs, R], or three empty tensors.
  LowRankTerm(Scratch& local, const Tensor& x, const Tensor* adapter, float scale)
      : narrow(adapter[0]),
        down(adapter[1]),
        up(adapter[2]),
        rank(narrow ? narrow.width() : 0),
        x_(x),
        scale_(scale),
        packed_down_(local.take(round_up(rank, kTileColumns) * max_words(x.width()))),
        sums_{local.take(kTileRows * kTileColumns), kTileColumns} {
    require(!narrow == !down && !narrow == !up, "part of an adapter");
    for (int i = 0; i < 3; ++i) {
      require(!adapter[i] || adapter[i].dtype == x.dtype, "the factors differ in dtype");
    }
  }

  // The words of a prepared row of narrow that are not padding.
  template <class T>
  Index depth() const {
    using Op = Operand<T>;
    return Op::kPairs ? ceil_div(rank, 2) : Op::kParts == 1 ? rank : Op::words(rank);
  }

  template <class T>
  void pack_down() const {
    const Index words = Operand<T>::words(x_.width());
    Factor<T>(down).pack({0, rank}, {0, words}, packed_down_, words * kTileColumns);
  }

  // Writes up to kTileRows rows of narrow, after `pack_down`. It leaves those rows of x and of
  // narrow prepared as left factors.
  template <class T>
  void narrow_rows(Range rows, Matrix x_words, Matrix narrow_words) const {
    using Op = Operand<T>;
    const Index words = Op::words(x_.width()), height = rows.end - rows.begin;
    for (Index r = 0; r < height; ++r) Op::prepare(x_.row(rows.begin + r), x_.width(), x_words[r]);
    for (Index m = rows.end; m < std::min(rows.end + height, x_.rows()); ++m) {
      prefetch(x_.row(m), std::min<Index>(x_.width(), 128));
    }
    for (Index n = 0; n < rank; n += kTileColumns) {
      const Index width = std::min<Index>(kTileColumns, rank - n);
      multiply<Op::kPairs>(Left::plain(x_words), {packed_down_ + n * words, kTileColumns}, height,
                           width, words, sums_);
      for (Index r = 0; r < height; ++r) {
        map(sums_[r], width, [this](Vec sum) { return sum * scale_; }, sums_[r]);
        write(narrow.row(rows.begin + r).from(n), width, sums_[r]);
      }
    }
    for (Index r = 0; r < height; ++r) {
      Op::prepare(narrow.row(rows.begin + r), rank, narrow_words[r]);
    }
  }

  const Tensor &narrow, &down, &up;
  const Index rank;  // 0 without an adapter

 private:
  const Tensor& x_;
  const float scale_;
  float* const packed_down_;
  const Matrix sums_;
};

// For a product in integers, whose totals are floats: they start as the adapter's term.
class StartingTotals {
 public:
  StartingTotals(Arguments& a, const Tensor& x, const Tensor* adapter, float scale)
      : term_(a.local, x, adapter, scale),
        x_(x),
        x_words_(take_matrix(a.local, term_.rank ? kTileRows : 0, max_words(x.width()))),
        narrow_words_{a.shared.take(x.rows() * max_words(term_.rank)), max_words(term_.rank)},
        packed_up_(a.local.take(kTileColumns * max_words(term_.rank))) {}

  explicit operator bool() const { return term_.rank; }

  // Calls `visit(m)` for each of the rows, while that row of x is in cache.
  template <class Visit>
  void prepare(Range rows, Visit visit) const {
    if (term_.rank) with_float_type(x_.dtype, [&](auto t) { term_.pack_down<decltype(t)>(); });
    for (Index first = rows.begin; first < rows.end; first += kTileRows) {
      const Range tile{first, std::min(first + kTileRows, rows.end)};
      if (term_.rank) {
        with_float_type(x_.dtype, [&](auto t) {
          term_.narrow_rows<decltype(t)>(tile, x_words_, narrow_words_.from(first));
        });
      }
      for (Index m = tile.begin; m < tile.end; ++m) {
        if (term_.rank && m + kTileRows < rows.end)
          prefetch(x_.row(m + kTileRows), std::min<Index>(x_.width(), 2048));
        visit(m);
      }
    }
  }

  // Fills whole vectors of totals [rows, columns], for rows that some thread has prepared.
  void fill(Range rows, Range columns, Matrix totals) const {
    const Index height = rows.end - rows.begin, width = columns.end - columns.begin;
    if (!term_.rank) {
      for (Index r = 0; r < height; ++r) map(totals[r], width, [] { return Vec{}; });
      return;
    }
    with_float_type(x_.dtype, [&](auto type) {
      using T = decltype(type);
      for (Index n = 0; n < width; n += kTileColumns) {
        const Index count = std::min<Index>(kTileColumns, width - n), first = columns.begin + n;
        Factor<T>(term_.up).pack({first, first + count}, {0, Operand<T>::words(term_.rank)},
                                 packed_up_, 0);
        multiply<Operand<T>::kPairs>(Left::plain(narrow_words_.from(rows.begin)),
                                     {packed_up_, kTileColumns}, height, count, term_.depth<T>(),
                                     totals.from(0, n));
      }
    });
  }

 private:
  const LowRankTerm term_;
  const Tensor& x_;
  const Matrix x_words_, narrow_words_;
  float* const packed_up_;
};

}  // namespace boostr
