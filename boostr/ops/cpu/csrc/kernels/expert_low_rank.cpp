// LoRA on stacks of weights. S tokens, J choices, E experts, K inputs, N outputs, R rank.
//
// A task is an expert. It holds that expert's factors in scratch, and takes its rows past them a
// few at a time, so each row comes from memory once.
#include "kernels/experts.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

// What both passes share. Their first tensors are x, experts, down, up, and the wide rows: the
// base's output, or its gradient.
class ExpertFactors {
 public:
  Index cycles() const {
    return capped_product(x_.rows() * rank_ / 4, x_.width() + outputs_.width());
  }

 protected:
  static constexpr Index kRows = 4 * kTileRows;

  explicit ExpertFactors(Arguments& a)
      : x_(a.tensors[0]),
        down_(a.tensors[2]),
        up_(a.tensors[3]),
        outputs_(a.tensors[4]),
        scale_(a.scalars[0]),
        rank_(up_.width()),
        sorted_(a.local, a.tensors[1], up_.size[0]),
        inputs_(take_matrix(a.local, kRows, x_.width())),
        wide_(take_matrix(a.local, kRows, outputs_.width())),
        narrow_(take_matrix(a.local, kRows, rank_)),
        down_by_input_(take_matrix(a.local, x_.width(), rank_)),
        staged_(take_matrix(a.local, kLanes, std::max(x_.width(), rank_))) {}

  void read_transposed(const Tensor& stack, Index expert, Matrix to) const {
    const Index rows = stack.size[1];
    for (Index first = 0; first < rows; first += kLanes) {
      for (Index i = 0; i < kLanes; ++i) {
        read(stack.at(expert, std::min(first + i, rows - 1)), stack.width(), staged_[i]);
      }
      transpose(staged_, kLanes, stack.width(), to.from(0, first));
    }
  }

  // Gathers the pairs' rows, and sets narrow = scale * x down'.
  void gather_and_narrow(const Index* pairs, Index rows) const {
    gather(x_, pairs, rows, inputs_);
    gather(outputs_, pairs, rows, wide_);
    scaled_product(inputs_, down_by_input_, rows, x_.width(), narrow_);
  }

  void scaled_product(Matrix left, Matrix right, Index rows, Index depth, Matrix to) const {
    multiply(Left::plain(left), right, rows, rank_, depth, to);
    for (Index r = 0; r < rows; ++r) map(to[r], rank_, [this](Vec v) { return v * scale_; }, to[r]);
  }

  const Tensor &x_, &down_, &up_, &outputs_;
  const float scale_;
  const Index rank_;
  SortedPairs sorted_;
  const Matrix inputs_, wide_, narrow_, down_by_input_, staged_;

 private:
  static void gather(const Tensor& from, const Index* pairs, Index rows, Matrix to) {
    for (Index r = 0; r < rows; ++r) {
      if (r + 1 < rows) prefetch(from.row(pairs[r + 1]), std::min<Index>(from.width(), 1024));
      read(from.row(pairs[r]), from.width(), to[r]);
    }
  }
};

// sum = out + narrow up'.
class ExpertLowRank : public ExpertFactors {
 public:
  explicit ExpertLowRank(Arguments& a)
      : ExpertFactors(a),
        sum_(a.tensors[5]),
        up_by_rank_(take_matrix(a.local, rank_, sum_.width())) {}

  void run(Team& team) {
    team.for_each(sorted_.sort(team), [&](Index task) {
      read_transposed(down_, sorted_.expert(task), down_by_input_);
      read_transposed(up_, sorted_.expert(task), up_by_rank_);
      sorted_.in_parts(task, kRows, [&](Index, const Index* pairs, Index rows) {
        gather_and_narrow(pairs, rows);
        multiply(Left::plain(narrow_), up_by_rank_, rows, sum_.width(), rank_, wide_, {Keep::kAll});
        for (Index r = 0; r < rows; ++r) write(sum_.row(pairs[r]), sum_.width(), wide_[r]);
      });
    });
  }

 private:
  const Tensor& sum_;
  const Matrix up_by_rank_;
};

// d_narrow = scale * d_out up, d_down = d_narrow' x and d_up = d_out' narrow.
class ExpertLowRankBackward : public ExpertFactors {
 public:
  explicit ExpertLowRankBackward(Arguments& a)
      : ExpertFactors(a),
        d_narrow_(a.tensors[5]),
        d_down_(a.tensors[6]),
        d_up_(a.tensors[7]),
        by_output_(take_matrix(a.local, outputs_.width(), rank_)),
        d_rows_(take_matrix(a.local, kRows, rank_)),
        down_sums_(take_matrix(a.local, rank_, x_.width())),
        up_sums_(take_matrix(a.local, rank_, outputs_.width())) {}

  void run(Team& team) {
    const Index active = sorted_.sort(team);
    const Range mine = team.share(up_.size[0]);
    std::fill_n(staged_[0], staged_.pitch, 0.0f);
    for (Index expert = mine.begin; expert < mine.end; ++expert) {
      if (sorted_.rows_of(expert)) continue;
      for (const Tensor* stack : {&d_down_, &d_up_}) write_factor(*stack, expert, {staged_[0], 0});
    }
    team.for_each(active, [&](Index task) { differentiate(task); });
  }

 private:
  void differentiate(Index task) const {
    const Index expert = sorted_.expert(task), inputs = x_.width(), outputs = outputs_.width();
    read_transposed(down_, expert, down_by_input_);
    for (Index n = 0; n < outputs; ++n) read(up_.at(expert, n), rank_, by_output_[n]);
    Keep keep{Keep::kNothing};
    sorted_.in_parts(task, kRows, [&](Index, const Index* pairs, Index rows) {
      gather_and_narrow(pairs, rows);
      scaled_product(wide_, by_output_, rows, outputs, d_rows_);
      for (Index r = 0; r < rows; ++r) write(d_narrow_.row(pairs[r]), rank_, d_rows_[r]);
      multiply(Left::transposed(d_rows_), inputs_, rank_, inputs, rows, down_sums_, keep);
      multiply(Left::transposed(narrow_), wide_, rank_, outputs, rows, up_sums_, keep);
      keep.how = Keep::kAll;
    });
    write_factor(d_down_, expert, down_sums_);
    transpose(up_sums_, rank_, outputs, by_output_);
    write_factor(d_up_, expert, by_output_);
  }

  static void write_factor(const Tensor& stack, Index expert, Matrix from) {
    for (Index i = 0; i < stack.size[1]; ++i) write(stack.at(expert, i), stack.width(), from[i]);
  }

  const Tensor &d_narrow_, &d_down_, &d_up_;
  const Matrix by_output_, d_rows_, down_sums_, up_sums_;
};

// The scalar is the scale.
template <class Pass>
bool define_expert_factors(const char* name, std::vector<Parameter> own) {
  own.insert(own.begin(), {{"x", "SJK", kFloats},
                           {"experts", "SJ", kIntegers},
                           {"down", "ERK", kFloats},
                           {"up", "ENR", kFloats}});
  return define_kernel<Pass>(name, std::move(own), 1);
}

const bool kExpertLowRank[] = {
    define_expert_factors<ExpertLowRank>(
        "add_expert_low_rank", {{"out", "SJN", kFloats}, {"sum", "SJN", kFloats | kWritten}}),
    define_expert_factors<ExpertLowRankBackward>("add_expert_low_rank_backward",
                                                 {{"d_out", "SJN", kFloats},
                                                  {"d_narrow", "SJR", kFloats | kWritten},
                                                  {"d_down", "ERK", kFloats | kWritten},
                                                  {"d_up", "ENR", kFloats | kWritten}}),
};

}  // namespace
}  // namespace boostr
