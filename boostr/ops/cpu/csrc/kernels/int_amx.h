// A panel's products by Intel's AMX. A chunk's unpacked words are a tile as they lie.
//
// Every span has its own scales, so its sums must leave the tiles for the vector units, and those
// set the pace. By Intel's throughputs, 16 rows by 16 outputs by a span of 32 take 16 cycles to
// multiply and about 32 to store and scale, where VNNI takes 88 to 96. A span of 16 would take the
// same 32 against 56 to 64, which is too close to trust without a timing.
#pragma once

#include "kernels/int_products.h"
#include "simd/amx.h"

namespace boostr {

template <class P>
struct AmxProducts {
  static constexpr bool kPays = P::kParts == 1;
  static constexpr Index kLeastRows = 2 * amx::kRows;  // to repay configuring the tiles

  static BOOSTR_INLINE void arrange(Bits*) {}  // the levels need no reordering

  static void multiply(const void* unpacked, Index chunks, const void* rounded, Index rows,
                       float* totals, NextPanel next) {
    const auto* panel = static_cast<const typename P::Unpacked*>(unpacked);
    const auto* x = static_cast<const typename P::Rounded*>(rounded);
    // A step is a chunk of 16 rows. The last rows overlap those before, so x is not overrun.
    const Index steps = ceil_div(rows, amx::kRows) * chunks;
    const auto top = [&](Index row) { return std::min(row, rows - amx::kRows); };
    const auto advance = [&](Place& at) {
      if (++at.chunk == chunks) at = {at.row + amx::kRows, 0};
    };
    next.pace = round_up(ceil_div(next.end - next.at, steps), 64);
    // Torch shares these threads, and gives the tiles other shapes.
    static constexpr amx::Shapes kShapes = shapes();
    amx::configure(kShapes);
    // Sums are scaled two steps late, so that the vector units never wait for the tiles.
    Sums sums[2];
    Place ahead{}, behind{};
    for (Index step = 0; step < steps + 2; ++step) {
      if (step < steps) {
        next.advance();
        amx::load<kX>(x[top(ahead.row)].words[ahead.chunk], sizeof *x);
        each_vector([&](auto v) BOOSTR_LAMBDA {
          amx::load<kLevels + v()>(panel[ahead.chunk * kPanelVectors + v()].words, sizeof(Bits));
          amx::zero<v()>();
          amx::multiply<v(), kX, kLevels + v()>();
        });
        advance(ahead);
      }
      Sums& own = sums[step % 2];
      if (step >= 2) {
        const Index first = top(behind.row);
        scale(own, behind.row - first, panel + behind.chunk * kPanelVectors, x + first,
              behind.chunk, totals + first * kTotalsPitch);
        advance(behind);
      }
      if (step < steps) {
        each_vector([&](auto v) BOOSTR_LAMBDA { amx::store<v()>(&own[0][v()], sizeof own[0]); });
      }
    }
    amx::release();  // or every switch of threads saves the tiles, and the core cannot sleep deeply
  }

 private:
  // The tiles: the sums of each vector of the panel, then the levels of each, then x.
  static constexpr int kLevels = kPanelVectors, kX = 2 * kPanelVectors;
  using Sums = Bits[amx::kRows][kPanelVectors];
  struct Place {
    Index row, chunk;
  };

  static constexpr amx::Shapes shapes() {
    amx::Shapes all;
    for (int t = 0; t <= kX; ++t) {
      all.rows[t] = t >= kLevels && t < kX ? kQuads : amx::kRows;
      all.row_bytes[t] = t == kX ? kChunk : sizeof(Bits);
    }
    return all;
  }

  // A tile's number is part of an instruction, so it must be a constant.
  template <int V = 0, class Action>
  static BOOSTR_INLINE void each_vector(Action action) {
    action(std::integral_constant<int, V>());
    if constexpr (V + 1 < kPanelVectors) each_vector<V + 1>(action);
  }

  // Adds the sums of chunk c to the totals, from row `first` on.
  static BOOSTR_INLINE void scale(const Sums& sums, Index first, const typename P::Unpacked* panel,
                                  const typename P::Rounded* x, Index c, float* totals) {
    Factors factors[kPanelVectors];
    each<kPanelVectors>([&](int v) { factors[v] = panel[v].factors(0); });
    // The next 16 rows and their totals are in L2. Each chunk asks for two rows.
    const Index later = amx::kRows + 2 * c;
    BOOSTR_UNROLL
    for (Index byte = 0; byte < Index{2 * sizeof *x}; byte += 64) {
      prefetch(reinterpret_cast<std::uintptr_t>(x) + later * sizeof *x + byte);
    }
    each<2 * kPanelVectors>([&](int i) {
      prefetch(reinterpret_cast<std::uintptr_t>(totals) +
               4 * ((later + i % 2) * kTotalsPitch + i / 2 * kLanes));
    });
    for (Index r = first; r < amx::kRows; ++r) {
      const float step = x[r].steps[c], sum = x[r].sums[0][c];
      BOOSTR_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        P::add_span(sums[r][v], factors[v], step, sum, totals + r * kTotalsPitch + v * kLanes);
      }
    }
  }
};

}  // namespace boostr
