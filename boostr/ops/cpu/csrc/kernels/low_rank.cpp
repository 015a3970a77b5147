// A LoRA update in two calls. The first needs only the projection's input, so it follows the base's
// product with no barrier. A token gets the same bits however many tokens and threads there are.
#include <functional>

#include "runtime/kernel.h"
#include "simd/dots.h"

namespace boostr {
namespace {

// What both calls share: which ranks each token uses, and how the threads divide the work.
class LowRank {
 protected:
  static constexpr int kTokens = kRegisters == 32 ? 4 : 2;  // to a tile
  static constexpr Index kOwnTokens = 32;  // with so many each, the threads divide the tokens
  // How many bytes are fetched ahead: in all, and for each rank where those lie apart.
  static constexpr Index kLead = 4096, kRankLead = 256;

  explicit LowRank(Arguments& a)
      : narrow_(a.tensors[0]),
        up_(a.tensors[1]),
        choices_(a.tensors[2]),
        spans_(a.tensors[3]),
        tokens_(narrow_.rows()),
        rank_(narrow_.width()),
        outputs_(up_.size[0]),
        run_(choices_ ? tokens_ / choices_.width() : tokens_) {
    require(!choices_ == !spans_, "choices and spans go together");
    require(!spans_ || spans_.width() == 2, "a span is not two ranks");
    require(!choices_ || tokens_ % choices_.width() == 0, "the runs of tokens are not equal");
    require(up_.stride[0] == 1 || up_.stride[1] == 1, "up is dense neither way");
  }

  bool divides_tokens(const Team& team) const { return tokens_ >= kOwnTokens * team.size; }

  Range outputs_of(const Team& team) const {
    return divides_tokens(team) ? Range{0, outputs_} : team.share(outputs_, 32);
  }

  // Calls `action(tokens, ranks)` for this thread's tiles, each of which has one adapter.
  template <class Action>
  void for_tiles(Team& team, Action action) const {
    const Range mine = divides_tokens(team) ? team.share(tokens_, kTokens) : Range{0, tokens_};
    for (Index first = mine.begin, end; first < mine.end; first = end) {
      const Index choice = choice_of(first), most = std::min(first + kTokens, mine.end);
      for (end = first + 1; end < most && choice_of(end) == choice;) ++end;
      action(Range{first, end}, ranks_of(choice, team));
    }
  }

  const Tensor &narrow_, &up_, &choices_, &spans_;
  const Index tokens_, rank_, outputs_, run_;

 private:
  Index choice_of(Index token) const { return choices_ ? choices_.at().integer(token / run_) : 0; }

  Range ranks_of(Index choice, Team& team) const {
    if (!spans_) return {0, rank_};
    if (0 <= choice && choice < spans_.size[0]) {
      const Index begin = spans_.at(choice).integer(0), end = spans_.at(choice).integer(1);
      if (0 <= begin && end <= rank_) return {begin, std::max(begin, end)};
    }
    team.fail("add_low_rank: a choice or its span lies outside the factors");
    return {0, 0};
  }
};

// narrow = x down', for each token's own ranks. It also fetches the start of `up`, which is next.
class LowRankDown : LowRank {
 public:
  explicit LowRankDown(Arguments& a)
      : LowRank(a),
        x_(a.tensors[4]),
        down_(a.tensors[5]),
        depth_(x_.width()),
        prepared_{a.local.take(kTokens * (max_words(depth_) + kLanes)), max_words(depth_) + kLanes},
        sums_{a.local.take(kTokens * padded(rank_)), padded(rank_)},
        wide_(a.local.take(padded(depth_))),
        rounded_(a.local.take<char>(depth_ * sizeof(float))) {}

  Index cycles() const { return capped_product(rank_ * depth_, tokens_ + 1); }

  void run(Team& team) {
    for_tiles(team, [&](Range tokens, Range ranks) {
      const Index count = ranks.end - ranks.begin;
      const Range part = divides_tokens(team) ? Range{0, count} : team.share(count, 4);
      const Range mine{ranks.begin + part.begin, ranks.begin + part.end};
      if (mine.begin < mine.end) {
        with_float_type(down_.dtype, [&](auto type) { project<decltype(type)>(tokens, mine); });
      }
      if (!count || tokens.begin) return;
      const Row next = up_.at(outputs_of(team).begin).from(ranks.begin);
      if (up_.stride[0] != 1) return fetch(next, kLead);
      for (Index r = 0; r < count; ++r) fetch(next.from(r), kRankLead);
    });
  }

 private:
  // The factors are too short for the processor's prefetcher to get going.
  static void fetch(Row start, Index bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(start.data);
    for (Index offset = 0; offset < bytes; offset += 64) prefetch_stream(address + offset);
    asm volatile("");  // or GCC finds that the function has no effect
  }

  template <class T>
  void project(Range tokens, Range ranks) {
    const Index count = tokens.end - tokens.begin, width = ranks.end - ranks.begin;
    for (Index r = 0; r < 4; ++r) fetch(down_.at(ranks.begin + width / 4 * r), kLead / 4);
    for (Index m = 0; m < count; ++m) {
      Row x = x_.row(tokens.begin + m);
      if constexpr (std::is_same_v<T, float>) {
        read(x, depth_, prepared_[m]);
        continue;
      }
      if (x.dtype != down_.dtype) {
        read(x, depth_, wide_);
        write(x = {rounded_, down_.dtype, 1}, depth_, wide_);
      }
      Operand<T>::prepare(x, depth_, prepared_[m]);
    }
    multiply<4, T>(ranks.begin, width / 4, count, sums_);
    multiply<1, T>(ranks.end - width % 4, width % 4, count, sums_.from(0, width - width % 4));
    for (Index m = 0; m < count; ++m) {
      std::copy_n(sums_[m], width, narrow_.row(tokens.begin + m).as<float>() + ranks.begin);
    }
  }

  template <int Rows, class T>
  void multiply(Index first, Index tiles, Index count, Matrix sums) const {
    if (!tiles) return;
    const Index pitch = down_.stride[0];
    const T* stored = down_.at(first).as<T>();
    Lookahead<Rows> ahead{reinterpret_cast<std::uintptr_t>(stored) + kLead / 4,
                          tiles * pitch * Index{sizeof(T)}, 1};
    dots<Rows>(stored, {pitch, tiles * pitch}, tiles, depth_, prepared_, count, sums, {1, tiles},
               ahead);
  }

  const Tensor &x_, &down_;
  const Index depth_;
  const Matrix prepared_, sums_;
  float* wide_;
  char* rounded_;
};

// out = base + scale * narrow up'. A token with no ranks gets a copy of its base.
class LowRankUp : LowRank {
 public:
  explicit LowRankUp(Arguments& a)
      : LowRank(a),
        out_(a.tensors[4]),
        base_(a.tensors[5]),
        scale_(a.scalars[0]),
        scaled_{a.local.take(kTokens * padded(rank_)), padded(rank_)},
        sums_{a.local.take(kTokens * kBand), kBand},
        terms_(a.local.take(padded(outputs_))) {}

  Index cycles() const { return capped_product(rank_ * outputs_, tokens_ + 1); }

  void run(Team& team) {
    const Range mine = outputs_of(team);
    if (mine.begin == mine.end) return;
    for_tiles(team, [&](Range tokens, Range ranks) {
      if (ranks.begin < ranks.end) return update(tokens, ranks, mine);
      for (Index m = tokens.begin; m < tokens.end; ++m) {
        move_row(base_.row(m).from(mine.begin), out_.row(m).from(mine.begin), mine.end - mine.begin,
                 terms_);
      }
    });
  }

 private:
  static constexpr Index kBand = 512;  // outputs between two writes

  void update(Range tokens, Range ranks, Range outputs) const {
    const Index count = tokens.end - tokens.begin, rank = ranks.end - ranks.begin;
    for (Index m = 0; m < count; ++m) {
      read(narrow_.row(tokens.begin + m).from(ranks.begin), rank, scaled_[m]);
      map(scaled_[m], rank, [this](Vec value) { return value * scale_; }, scaled_[m]);
    }
    for (Index first = outputs.begin; first < outputs.end; first += kBand) {
      const Index width = std::min(kBand, outputs.end - first);
      with_float_type(up_.dtype, [&](auto type) {
        const auto* up = up_.at(first).from(ranks.begin).as<decltype(type)>();
        if (up_.stride[0] != 1) return by_output(up, rank, width, count);
        with_constant<kTokens>(count, [&](auto tile) { by_rank<tile()>(up, rank, width); });
      });
      for (Index m = 0; m < count; ++m) {
        read(base_.row(tokens.begin + m).from(first), width, terms_);
        map(terms_, width, std::plus<>(), terms_, sums_[m]);
        write(out_.row(tokens.begin + m).from(first), width, terms_);
      }
    }
  }

  // Each rank's outputs lie together, so no sum crosses lanes.
  template <int Count, class T>
  void by_rank(const T* up, Index rank, Index width) const {
    const Index pitch = up_.stride[1];
    const auto tile = [&](Index n, auto vectors, auto get) {
      constexpr int kWide = vectors();
      Vec sums[Count][kWide] = {};
      for (Index r = 0; r < rank; ++r) {
        const auto ahead = reinterpret_cast<std::uintptr_t>(up + r * pitch + n) + kRankLead;
        for (std::size_t i = 0; i < kWide * kLanes * sizeof(T); i += 64) prefetch_stream(ahead + i);
        each<kWide>([&](int v) {
          const Vec weights = get(up + r * pitch + n + v * kLanes);
          each<Count>([&](int m) { sums[m][v] = madd(splat(scaled_[m][r]), weights, sums[m][v]); });
        });
      }
      each<Count>([&](int m) {
        each<kWide>([&](int v) { store(sums_[m] + n + v * kLanes, sums[m][v]); });
      });
    };
    const auto whole = [](const T* from) { return load(from); };
    const std::integral_constant<int, 1> one;
    Index n = 0;
    for (; n + 4 * kLanes <= width; n += 4 * kLanes)
      tile(n, std::integral_constant<int, 4>(), whole);
    for (; n + kLanes <= width; n += kLanes) tile(n, one, whole);
    if (n < width) tile(n, one, [&](const T* from) { return load_some(from, width - n); });
  }

  // Each output's ranks lie together, as they do in training.
  template <class T>
  void by_output(const T* up, Index rank, Index width, Index count) const {
    const Index pitch = up_.stride[0], whole = rank / kLanes * kLanes;
    const Index room = reinterpret_cast<const T*>(up_.data + up_.extent()) - up;
    Bits kept{};  // the lanes of a last, partial vector
    for (Index i = 0; i < rank - whole; ++i) kept[i] = ~0u;
    for (Index n = 0; n < width; n += kLanes) {
      const bool is_inside = n + kLanes <= width && (n + kLanes - 1) * pitch + padded(rank) <= room;
      for (Index m = 0; m < count; ++m) {
        Vec sums[kLanes] = {};
        const auto add = [&](Index r, auto get) __attribute__((always_inline)) {
          const Vec factors = load(scaled_[m] + r);
          const T* row = up + n * pitch + r;
          each<kLanes>([&](int i) __attribute__((always_inline)) {
            prefetch_stream(reinterpret_cast<std::uintptr_t>(row) + kLead);
            sums[i] = madd(factors, get(row), sums[i]);
            row += pitch;
            asm("" : "+r"(row));  // or each row gets a pointer of its own, and they spill
          });
        };
        if (is_inside) {
          for (Index r = 0; r < whole; r += kLanes) {
            add(r, [](const T* row) { return load(row); });
          }
          if (whole < rank) {
            add(whole, [&](const T* row) { return (Vec)((Bits)load(row) & kept); });
          }
          store(sums_[m] + n, lane_sums<kLanes>(sums));
        } else {
          store(sums_[m] + n, at_edge(up + n * pitch, rank, width - n, scaled_[m]));
        }
      }
    }
  }

  // The same sums, from outputs beyond which nothing may be read.
  template <class T>
  __attribute__((noinline)) Vec at_edge(const T* up, Index rank, Index width,
                                        const float* factors) const {
    Vec sums[kLanes] = {};
    for (Index i = 0; i < std::min<Index>(width, kLanes); ++i) {
      for (Index r = 0; r < rank; r += kLanes) {
        sums[i] = madd(load(factors + r), load_some(up + i * up_.stride[0] + r, rank - r), sums[i]);
      }
    }
    return lane_sums<kLanes>(sums);
  }

  const Tensor &out_, &base_;
  const float scale_;
  const Matrix scaled_, sums_;
  float* terms_;
};

const bool kLowRankDown =
    define_kernel<LowRankDown>("low_rank_down", {{"narrow", "*R", kOnlyFloat32 | kDense | kWritten},
                                                 {"up", "NR", kFloats},
                                                 {"choices", "B", kIntegers | kOptional},
                                                 {"spans", "AS", kIntegers | kOptional},
                                                 {"x", "*K", kFloats},
                                                 {"down", "RK", kFloats | kDense}});

const bool kLowRankUp = define_kernel<LowRankUp>("low_rank_up",
                                                 {{"narrow", "*R", kOnlyFloat32 | kDense},
                                                  {"up", "NR", kFloats},
                                                  {"choices", "B", kIntegers | kOptional},
                                                  {"spans", "AS", kIntegers | kOptional},
                                                  {"out", "*N", kFloats | kWritten},
                                                  {"base", "*N", kFloats}},
                                                 1);

}  // namespace
}  // namespace boostr
