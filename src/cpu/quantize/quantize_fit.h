#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>

// The search behind the encoders: which scale, and which offset, leave the least squared error.
// Each candidate rounds the values to a grid, and least squares then gives its best scale.
namespace moemesh::cpu::fit {

/// Four floats are one register on every CPU, so results do not depend on the instruction set.
using Lanes = float __attribute__((vector_size(16)));
using Values = std::span<const float>;  // a multiple of four

inline Lanes load(const float* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof lanes);
  return lanes;
}

inline float total(Lanes lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

/// 1 / value, or 0 where that would overflow.
inline float inverse(float value) { return std::abs(value) > 1e-37F ? 1.0F / value : 0.0F; }

struct Range {
  float low;
  float high;

  /// The end that is further from zero, with its sign.
  [[nodiscard]] float extreme() const { return high > -low ? high : low; }
};

inline Range range_of(Values values) {
  Lanes low = load(values.data());
  Lanes high = low;
  for (size_t at = 4; at < values.size(); at += 4) {
    const Lanes x = load(&values[at]);
    low = x < low ? x : low;
    high = x > high ? x : high;
  }
  return {std::min({low[0], low[1], low[2], low[3]}),
          std::max({high[0], high[1], high[2], high[3]})};
}

/// The whole numbers from Low to High. A code counts from the lowest level.
template <int Low, int High>
struct Integers {
  static constexpr float kLowest = Low;
  static constexpr float kHighest = High;

  static Lanes level(Lanes x) {
    constexpr float kRounder = 0x1.8p23F;  // leaves no bits for a fraction
    x = x > kLowest ? x : kLowest;
    x = x < kHighest ? x : kHighest;
    return x + kRounder - kRounder;
  }
  static Lanes code(Lanes x) { return level(x) - kLowest; }
};

/// Rising levels from a table. A code is a place in it.
template <const auto& Levels>
struct Table {
  static constexpr float kLowest = Levels.front();
  static constexpr float kHighest = Levels.back();

  static Lanes level(Lanes x) { return climb<true>(x) + kLowest; }
  static Lanes code(Lanes x) { return climb<false>(x); }

 private:
  template <bool ByLevel>
  static Lanes climb(Lanes x) {
    Lanes height = {};
#pragma GCC unroll 16
    for (size_t step = 1; step < Levels.size(); ++step) {
      const float rise = ByLevel ? Levels[step] - Levels[step - 1] : 1.0F;
      height += x > (Levels[step] + Levels[step - 1]) / 2 ? rise : Lanes{};
    }
    return height;
  }
};

/// A level stands for scale * level + offset.
struct Line {
  float scale = 0;
  float offset = 0;
};

template <class Grid>
float squared_error(Values values, Line line) {
  const float step = inverse(line.scale);
  Lanes sum = {};
  for (size_t at = 0; at < values.size(); at += 4) {
    const Lanes x = load(&values[at]) - line.offset;
    const Lanes miss = x - Grid::level(x * step) * line.scale;
    sum += miss * miss;
  }
  return total(sum);
}

template <class Grid>
void nearest_codes(Values values, Line line, uint8_t* codes) {
  using Words = int32_t __attribute__((vector_size(16)));
  const float step = inverse(line.scale);
  for (size_t at = 0; at < values.size(); at += 4) {
    const Lanes code = Grid::code((load(&values[at]) - line.offset) * step);
    const auto words = __builtin_convertvector(code, Words);
    for (int lane = 0; lane < 4; ++lane) codes[at + lane] = static_cast<uint8_t>(words[lane]);
  }
}

/// The best scale with no offset. Each of `reaches` is a level to try the extreme value at.
template <class Grid>
float best_scale(Values values, std::span<const float> reaches) {
  const float extreme = range_of(values).extreme();
  const float unit = inverse(extreme);
  float best = 0;
  float best_gain = 0;
  for (const float reach : reaches) {
    Lanes cross = {};
    Lanes square = {};
    for (size_t at = 0; at < values.size(); at += 4) {
      const Lanes x = load(&values[at]) * unit;
      const Lanes level = Grid::level(x * reach);
      cross += x * level;
      square += level * level;
    }
    const float scale = total(cross) * inverse(total(square));
    if (const float gain = scale * total(cross); gain > best_gain) {
      best = scale;
      best_gain = gain;
    }
  }
  return best * extreme;
}

/// The least-squares line through the levels that `start` rounds to, with an offset of at most
/// `top_offset`.
template <class Grid>
Line refit_line(Values values, Line start, float top_offset) {
  const float step = inverse(start.scale);
  Lanes xs = {};
  Lanes levels = {};
  Lanes crosses = {};
  Lanes squares = {};
  for (size_t at = 0; at < values.size(); at += 4) {
    const Lanes x = load(&values[at]) - start.offset;
    const Lanes level = Grid::level(x * step);
    xs += x;
    levels += level;
    crosses += x * level;
    squares += level * level;
  }
  const auto count = static_cast<float>(values.size());
  const float level_sum = total(levels);
  const float spread = count * total(squares) - level_sum * level_sum;
  if (spread <= 0) return start;
  const float scale = (count * total(crosses) - level_sum * total(xs)) / spread;
  const float offset = start.offset + (total(xs) - scale * level_sum) / count;
  if (offset <= top_offset) return {scale, offset};
  return {(total(crosses) + (start.offset - top_offset) * level_sum) / total(squares), top_offset};
}

/// The best line for a grid that starts at 0.
template <class Grid>
Line best_line(Values values, float top_offset) {
  const Range range = range_of(values);
  const float low = std::min(range.low, top_offset);
  const float step = (range.high - low) / Grid::kHighest;
  Line best = {step, low};
  float least = squared_error<Grid>(values, best);
  // Either end may lie a little outside the grid or inside it, by these parts of a step.
  constexpr std::array kSlack = {0.0F, 0.35F, -0.3F};
  for (const float below : kSlack) {
    for (const float above : kSlack) {
      const Line start = {step - (below + above) * step / Grid::kHighest, low + below * step};
      const Line line = refit_line<Grid>(values, start, top_offset);
      if (const float error = squared_error<Grid>(values, line); error < least) {
        best = line;
        least = error;
      }
    }
  }
  return best;
}

}  // namespace moemesh::cpu::fit
