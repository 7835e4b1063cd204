// How a matmul is cut into tasks, so that a team of any size gets equal shares.
#pragma once

#include "../team.h"

namespace lb {
namespace {

// A core reads memory fastest as several streams that lie far apart.
constexpr int kStreams = 3;

// One token's tasks. The first `part` take a unit, such as a panel, from each of kStreams equal parts. Each
// unit that is left over is a task by itself.
struct StreamTasks {
  i64 units, part;

  StreamTasks(i64 units, bool has_streams) : units(units), part(has_streams ? units / kStreams : 0) {}

  // Tasks of several streams are too coarse when they would leave threads idle for a tenth of a stage. So
  // many cores fill the memory bus with one stream each.
  static bool suit(i64 stage_units, i64 threads) {
    const i64 each = ceil_div(stage_units, threads);
    return threads <= kFewThreads || (each >= 3 * kStreams && 10 * round_up(each, kStreams) <= 11 * each);
  }

  i64 count() const { return units - (kStreams - 1) * part; }
  i64 first_unit(i64 task) const { return task < part ? task : task + (kStreams - 1) * part; }
  i64 step(i64 task) const { return task < part ? part : 0; }

 private:
  static constexpr i64 kFewThreads = 4;
};

struct TokenRange {
  i64 first, count;
};

// Several tokens' tasks: each strip with each group of the tokens. There is one group, unless the strips
// alone do not go round the threads evenly.
class StripTasks {
 public:
  StripTasks(i64 strips, i64 tokens, i64 batch, i64 threads)
      : strips_(strips), tokens_(tokens), group_(tokens) {
    auto time = [&](i64 group) {
      return ceil_div(strips * ceil_div(tokens, group), threads) * (group + kTaskCost);
    };
    for (i64 groups = 2, least = time(tokens); groups <= lesser(threads, tokens / kLeastGroup); ++groups) {
      const i64 group = round_up(ceil_div(tokens, groups), batch);
      if (21 * time(group) < 20 * least) least = time(group_ = group);
    }
  }

  i64 count() const { return strips_ * ceil_div(tokens_, group_); }
  i64 strip(i64 task) const { return task % strips_; }
  TokenRange tokens(i64 task) const {
    const i64 first = task / strips_ * group_;
    return {first, lesser(group_, tokens_ - first)};
  }

 private:
  // Reading and decoding a strip takes about as long as multiplying it with kTaskCost tokens.
  static constexpr i64 kLeastGroup = 24, kTaskCost = 8;

  i64 strips_, tokens_, group_;
};

}  // namespace
}  // namespace lb
