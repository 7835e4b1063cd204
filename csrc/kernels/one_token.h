// One token times a weight matrix. It does so little with each weight that memory sets the pace.
//
// The sums are those of a `Strip`, bit for bit.
#pragma once

#include "matmul.h"
#include "shares.h"

namespace lb {
namespace {

// Prefetches a fixed distance ahead in each stream, a line at a time: bursts stall the core.
template <int kBlockBytes>
struct Streams {
  static constexpr int kDistance = 1024, kLines = ceil_div(kBlockBytes, 64);
  const bool once = prefetch_once_is_fast();

  LB_INLINE void begin(const u8* first, i64 stride, int count) const {
    for (int at = 0; at < kDistance; at += 64)
      for (int s = 0; s < count; ++s) fetch(first, s * stride + at);
  }
  LB_INLINE void at_block(i64) const {}
  LB_INLINE void at_group(const u8* block, int group) const {
    for (int line = group * kLines / kGroups; line < (group + 1) * kLines / kGroups; ++line)
      fetch(block, kDistance + 64 * line);
  }
  LB_INLINE void fetch(const u8* base, i64 at) const { once ? prefetch_once(base, at) : prefetch(base, at); }
};

constexpr i64 panels_in(i64 rows) { return ceil_div(rows, kLanes); }

// One task's panels: stream s has panel `first + s * step`. Without a step there is one stream.
struct PanelStreams {
  i64 first, step;

  static PanelStreams of_task(StreamTasks tasks, i64 task) {
    return {tasks.first_unit(task), tasks.step(task)};
  }

  int count() const { return step ? kStreams : 1; }
  i64 first_row(int stream) const { return (first + stream * step) * kLanes; }

  // The start of these streams, for a thread that has time to fetch it in advance.
  Upcoming upcoming(const Linear& linear) const {
    constexpr i64 kMostBytes = 48 << 10;
    Upcoming streams;
    with_codec(linear.format, [&](auto codec) {
      const i64 bytes = panel_bytes<decltype(codec)>(linear.cols), panels = step ? step - first % step : 1;
      streams = {panel_of<decltype(codec)>(linear, first), count(), step * bytes,
                 lesser(kMostBytes, panels * bytes)};
    });
    return streams;
  }
};

// Writes sixteen outputs for each stream, with their bias. Not for kDense.
LB_NOINLINE void multiply_one_token(const Linear& linear, PanelStreams panels, const Input& input,
                                    float* sums) {
  with_codec(linear.format, [&](auto codec) {
    using Codec = decltype(codec);
    const i64 blocks = blocks_in(linear.cols), stride = panels.step * panel_bytes<Codec>(linear.cols);
    const u8* weights = panel_of<Codec>(linear, panels.first);
    const Streams<Codec::kBytes> streams;
    streams.begin(weights, stride, panels.count());
    auto multiply = [&](auto count) LB_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      if constexpr (Codec::kInteger) {
        integer_tile<Codec, 1, kCount>(weights, stride, blocks, input.blocks(0), input.block_stride(), sums,
                                       streams);
      } else {
        float_tile<Codec, 1, kCount>(weights, stride, blocks, input.row(0), 0, sums, streams);
      }
    };
    panels.step ? multiply(Int<kStreams>()) : multiply(Int<1>());
  });
  for (int s = 0; linear.bias.data && s < panels.count(); ++s)
    store(sums + s * kLanes, load(sums + s * kLanes) + load(linear.bias, panels.first_row(s), linear.rows));
}

}  // namespace
}  // namespace lb
