// Numbers the work of a stage of matmuls, so that a thread can find its weights before the stage begins.
#pragma once

#include "readers.h"

namespace lb {
namespace {

// The rows in one token's task on a float matrix. A router has few, and many threads would wait for them.
inline int dense_task_rows(const Linear& linear, bool has_streams) {
  return has_streams || linear.transposed ? kStrip : 4;
}

inline i64 one_token_units(const Linear& linear, bool has_streams) {
  return linear.format == kDense ? ceil_div(linear.rows, dense_task_rows(linear, has_streams))
                                 : StreamTasks(panels_in(linear.rows), has_streams).count();
}

// Which unit of which linear it is, and where that linear's outputs begin among those of all.
struct UnitPlace {
  int linear;
  i64 unit, first_column;
};

// The units of linears(0..count-1), one linear after another. For several tokens a unit is a strip.
template <class Linears>
class Units {
 public:
  Units(i64 count, Linears linears, i64 tokens, i64 threads) : linears_(linears), is_one_(tokens == 1) {
    i64 panels = 0;
    for (i64 i = 0; i < count; ++i) panels += panels_in(linears(i).rows);
    has_streams_ = is_one_ && StreamTasks::suit(panels, threads);
    for (i64 i = 0; i < count; ++i) count_ += in(i);
  }

  bool has_streams() const { return has_streams_; }
  i64 count() const { return count_; }
  i64 in(i64 index) const {
    return is_one_ ? one_token_units(linears_(index), has_streams_) : strips_in(linears_(index).rows);
  }

  UnitPlace find(i64 unit) const {
    UnitPlace place{0, unit, 0};
    for (; place.unit >= in(place.linear); ++place.linear) {
      place.unit -= in(place.linear);
      place.first_column += linears_(place.linear).rows;
    }
    return place;
  }

 private:
  Linears linears_;
  bool is_one_, has_streams_;
  i64 count_ = 0;
};

// The strip from that row on.
inline Upcoming strip_reads(const Linear& linear, i64 first_row) {
  constexpr i64 kMostBytes = 144 << 10;
  Upcoming strip;
  with_codec(linear.format, [&](auto codec) {
    const i64 bytes =
        lesser(2, panels_in(linear.rows - first_row)) * panel_bytes<decltype(codec)>(linear.cols);
    strip = {panel_of<decltype(codec)>(linear, first_row / kLanes), 1, 0, lesser(kMostBytes, bytes)};
  });
  return strip;
}

// So few tokens do not hide the time that their weights take to arrive.
constexpr bool waits_for_weights(i64 tokens) { return tokens < 24; }

// What this thread will read first when these linears project that many tokens.
inline Upcoming first_reads(const Team& team, const Linear* linears, i64 count, i64 tokens) {
  if (!waits_for_weights(tokens)) return {};
  auto linear_at = [&](i64 index) -> const Linear& { return linears[index]; };
  const Upcoming adapter = first_adapter_reads(team, count, linear_at);
  if (adapter.streams) return adapter;
  const Units units(count, linear_at, tokens, team.shares());
  const i64 first = team.first_task(units.count());
  if (first >= units.count()) return {};
  const UnitPlace place = units.find(first);
  const Linear& linear = linears[place.linear];
  if (tokens > 1) return strip_reads(linear, place.unit * kStrip);
  return PanelStreams::of_task({panels_in(linear.rows), units.has_streams()}, place.unit).upcoming(linear);
}

}  // namespace
}  // namespace lb
