// Attention for many queries, with an online softmax over blocks of keys.
//
// Everything is held transposed, with a column for each (query, head) that shares a key head. The
// softmax then runs down the columns and needs no sums across lanes, and keys and values are used
// in the layout that they have.
#include "kernels/attention.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

class AttentionTiled : public AttentionArguments {
 public:
  explicit AttentionTiled(Arguments& a)
      : AttentionArguments(a),
        pitch_(max_words(std::max(width_, value_width_))),
        staged_{a.local.take(kTileColumns * pitch_), pitch_},
        keys_block_{a.local.take(kBlock * (pitch_ + 16)), pitch_ + 16},
        values_block_{a.local.take(kBlock * (pitch_ + 16)), pitch_ + 16},
        scores_{a.local.take(kBlock * kTileColumns), kTileColumns},
        panels_(a.local.take<Panel>(kPanels)),
        matrices_(a.local.take(2 * kPanels * pitch_ * kTileColumns)) {}

  Index cycles() const {
    return capped_product(batch_ * q_.size[1] * queries_ * width_ / 16, keys_ + 64);
  }

  void run(Team& team) {
    FlushSubnormals flush;
    const Index columns = queries_ * sharing_, heads = batch_ * groups_;
    const Index panels = ceil_div(columns, kTileColumns);
    const Index wanted = std::min(ceil_div(4 * team.size, heads), panels);
    Index parts = std::max(ceil_div(panels, kPanels), wanted);
    // With few tasks to a thread, one left over would keep the others waiting.
    while (parts * heads % team.size && parts * heads < 8 * team.size && parts < panels) ++parts;
    team.for_each(parts * heads, [&](Index task) {
      // Late queries see the most keys, so they go first.
      const Range mine = cut(columns, parts - 1 - task / heads, parts, kTileColumns);
      with_float_type(q_.dtype, [&](auto type) {
        attend<decltype(type)>(task % heads / groups_, task % groups_, mine, team);
      });
    });
  }

 private:
  static constexpr Index kBlock = 96;                   // keys
  static constexpr Index kPanels = 512 / kTileColumns;  // that share one conversion of the keys

  // One tile's width of columns.
  struct Panel {
    Matrix queries, sums;  // [D, kTileColumns] and [V, kTileColumns]
    Range any, all;        // the keys that any column sees, and that all see
    std::int32_t begins[kTileColumns], ends[kTileColumns];
    float highest[kTileColumns], weight[kTileColumns], kept[kTileColumns];
  };

  template <class T>
  void attend(Index b, Index g, Range columns, Team& team) {
    using Op = Operand<T>;
    constexpr Index kInWord = Op::kPairs ? 2 : 1;  // keys
    const Index count = ceil_div(columns.end - columns.begin, kTileColumns);
    Range keys{keys_, 0};
    for (Index p = 0; p < count; ++p) {
      Panel& panel = open(p);
      for (Index c = 0; c < kTileColumns; ++c) {  // spare columns repeat the last
        const Index number = std::min(columns.begin + p * kTileColumns + c, columns.end - 1);
        prefetch(column(q_, b, g, std::min(number + 8, columns.end - 1)), width_);
        if (k_scales_) {
          read_query(column(q_, b, g, number), staged_[c]);
          to_words<T>(staged_[c]);
        } else {
          Op::prepare(column(q_, b, g, number), width_, staged_[c]);
        }
        include(panel, c, span(b, number / sharing_, team), g * sharing_ + number % sharing_);
      }
      transpose(staged_, kTileColumns, Op::words(width_), panel.queries);
      keys = {std::min(keys.begin, panel.any.begin), std::max(keys.end, panel.any.end)};
    }

    // Blocks start at multiples of kBlock, so a query's sums do not depend on its neighbours.
    for (Index first = keys.begin / kBlock * kBlock; first < keys.end; first += kBlock) {
      const Range block{std::max(first, keys.begin), std::min(first + kBlock, keys.end)};
      for (Index t = block.begin; t < block.end; ++t) {
        if (k_scales_) {
          read_codes(k_.at(b, g, t), width_, scale_of(k_scales_, b, g, t), keys_block_[t - first]);
          to_words<T>(keys_block_[t - first]);
        } else {
          Op::prepare(k_.at(b, g, t), width_, keys_block_[t - first]);
        }
      }
      convert_values<T>(b, g, first, block);
      for (Index p = 0; p < count; ++p) {
        Panel& panel = panels_[p];
        const Range next = cut(std::min(kBlock, keys.end - block.end), p, count);
        for (Index t = block.end + next.begin; t < block.end + next.end; ++t) {
          prefetch(k_.at(b, g, t), width_), prefetch(v_.at(b, g, t), value_width_);
        }
        const Range seen{std::max(block.begin, panel.any.begin),
                         std::min(block.end, panel.any.end)};
        if (seen.begin >= seen.end) continue;
        // A key that only completes a word is hidden, whatever its row of scratch holds.
        const Index begin = seen.begin / kInWord * kInWord,
                    length = round_up(seen.end - begin, kInWord);
        multiply<Op::kPairs>(Left::plain(keys_block_.from(begin - first)), panel.queries, length,
                             kTileColumns, Op::words(width_), scores_);
        soften<T>(panel, begin, length);
        multiply<Op::kPairs>(Left::transposed(values_block_.from((begin - first) / kInWord)),
                             scores_, value_width_, kTileColumns, length / kInWord, panel.sums,
                             {Keep::kByColumn, panel.kept});
      }
    }

    for (Index p = 0; p < count; ++p) {
      const Panel& panel = panels_[p];
      const Index first = columns.begin + p * kTileColumns;
      transpose(panel.sums, value_width_, kTileColumns, staged_);
      for (Index c = 0; c < std::min<Index>(kTileColumns, columns.end - first); ++c) {
        const float share = panel.ends[c] == 0 ? 0 : 1 / panel.weight[c];
        write_output(column(out_, b, g, first + c), staged_[c], share);
      }
    }
  }

  static float scale_of(const Tensor& scales, Index b, Index g, Index t) {
    return *scales.at(b, g, t).as<float>();
  }

  // Makes a padded row of floats, a query or a key, as many words as a row of T has. The order of
  // the channels is its own, which does for a dot product of two such rows.
  template <class T>
  void to_words(float* row) const {
    if (padded(width_) % Operand<T>::kStep) store(row + padded(width_), Vec{});
    for (Index i = 0; Operand<T>::kPairs && i < width_; i += 2 * kLanes) {
      store(row + i / 2, as_pairs(load(row + i), load(row + i + kLanes)));
    }
  }

  // Fills values_block_, whose first row is for key `first`. With pairs, a row holds two keys.
  template <class T>
  void convert_values(Index b, Index g, Index first, Range keys) const {
    const auto convert = [&](Index t, float* to) {
      if (t < keys.begin || t >= keys.end) {
        std::fill_n(to, padded(value_width_), 0.0f);
      } else if (v_scales_) {
        read_codes(v_.at(b, g, t), value_width_, scale_of(v_scales_, b, g, t), to);
      } else {
        read(v_.at(b, g, t), value_width_, to);
      }
    };
    if constexpr (Operand<T>::kPairs) {
      const bool is_plain = !v_scales_ && value_width_ % kLanes == 0;
      for (Index t = keys.begin / 2 * 2; t < keys.end; t += 2) {
        if (is_plain && t >= keys.begin && t + 1 < keys.end) {
          const T *even = v_.at(b, g, t).as<T>(), *odd = even + v_.stride[2];
          map(
              values_block_[(t - first) / 2], value_width_,
              [](Vec a, Vec b) { return (Vec)((Bits)a >> 16 | (Bits)b); }, even, odd);
          continue;
        }
        convert(t, staged_[0]), convert(t + 1, staged_[1]);
        map(
            values_block_[(t - first) / 2], value_width_,
            [](Vec a, Vec b) { return as_pairs(a, b); }, staged_[0], staged_[1]);
      }
    } else {
      for (Index t = keys.begin; t < keys.end; ++t) convert(t, values_block_[t - first]);
    }
  }

  Panel& open(Index p) {
    Panel& panel = panels_[p];
    panel.queries = {matrices_ + 2 * p * pitch_ * kTileColumns, kTileColumns};
    panel.sums = panel.queries.from(pitch_);
    panel.any = {keys_, 0};
    panel.all = {0, keys_};
    std::fill_n(panel.sums.data, pitch_ * kTileColumns, 0.0f);
    return panel;
  }

  void include(Panel& panel, Index c, Range keys, Index head) const {
    const Softmax initial = initial_softmax(head, kLog2E);
    panel.highest[c] = initial.highest, panel.weight[c] = initial.weight;
    panel.begins[c] = keys.begin;
    panel.ends[c] = keys.end;
    widen_spans(panel.any, panel.all, keys);
  }

  // Turns the scores of keys from `first` on into weights, and sets how much of the sums to keep.
  template <class T>
  void soften(Panel& panel, Index first, Index count) const {
    constexpr bool kPairs = Operand<T>::kPairs;
    const Matrix scores{scores_.data, kTileColumns};
    Vec scale = splat(log2_scale_), most[kTileVectors], total[kTileVectors] = {};
    if (first < panel.all.begin || first + count > panel.all.end || !(log2_scale_ > 0)) {
      for (Index t = 0; t < count; ++t) {
        each<kTileVectors>([&](int v) {
          const Ints seen = sees(panel.begins + v * kLanes, panel.ends + v * kLanes, first + t);
          float* at = scores[t] + v * kLanes;
          store(at, seen ? load(at) * scale : splat(-kInfinity));
        });
      }
      scale = splat(1);
    }
    each<kTileVectors>([&](int v) { most[v] = splat(-kInfinity); });
    for (Index t = 0; t < count; ++t) {
      each<kTileVectors>([&](int v) { most[v] = at_least(most[v], load(scores[t] + v * kLanes)); });
    }
    each<kTileVectors>(
        [&](int v) { most[v] = at_least(load(panel.highest + v * kLanes), most[v] * scale); });
    const auto weigh = [&](auto keys, Index t) __attribute__((always_inline)) {
      float* row = scores[t];
      constexpr int kCount = keys() * kTileVectors;
      Vec x[kCount];
      each<kCount>([&](int i) { x[i] = load(row + i * kLanes) * scale - most[i % kTileVectors]; });
      powers_of_two<Operand<T>::kBFloat>(x);
      each<kCount>([&](int i) { total[i % kTileVectors] += x[i]; });
      if constexpr (kPairs && keys() == 2) {
        each<kTileVectors>(
            [&](int v) { store(scores[t / 2] + v * kLanes, as_pairs(x[v], x[kTileVectors + v])); });
      } else {
        each<kCount>([&](int i) { store(row + i * kLanes, x[i]); });
      }
    };
    Index t = 0;
    for (; t + 2 <= count; t += 2) weigh(std::integral_constant<int, 2>(), t);
    if (t < count) weigh(std::integral_constant<int, 1>(), t);
    BOOSTR_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Vec kept = power_of_two(load(panel.highest + v * kLanes) - most[v]);
      store(panel.kept + v * kLanes, kept);
      store(panel.highest + v * kLanes, most[v]);
      store(panel.weight + v * kLanes, madd(load(panel.weight + v * kLanes), kept, total[v]));
    }
  }

  const Index pitch_;
  Matrix staged_, keys_block_, values_block_, scores_;
  Panel* panels_;
  float* matrices_;
};

const bool kAttentionTiled =
    define_kernel<AttentionTiled>("attention_tiled", AttentionArguments::parameters(), 1);
const bool kAttentionTiledSinks = define_kernel<WithSinks<AttentionTiled>>(
    "attention_tiled_sinks", WithSinks<AttentionTiled>::parameters(), 1);
const bool kInt8Tiled = define_kernel<WithScales<AttentionTiled>>(
    "int8_attention_tiled", WithScales<AttentionTiled>::parameters(), 1);

}  // namespace
}  // namespace boostr
