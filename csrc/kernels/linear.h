// Whole matmuls, shared out over a team strip by strip.
#pragma once

#include "readers.h"

namespace lb {
namespace {

// Tokens pass through the matmuls in equal chunks, small enough for their activations to stay in cache.
constexpr i64 kMostChunkTokens = 264;
constexpr i64 chunk_size(i64 tokens, i64 most = kMostChunkTokens) {
  return tokens <= most ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, most)), kTileTokens);
}

constexpr i64 strips_in(i64 rows) { return ceil_div(rows, kStrip); }

// Stands for the `fill` of a projection whose inputs are in place already.
struct Filled {
  void operator()(i64) const {}
};

// Calls fill(token) to put each token into `readers`, and then runs tasks that multiply them. Private inputs
// are filled inside a task: a thread that gets no task may be late, and find their source overwritten.
template <class Fill, class Task>
void for_each_task(Team& team, const Readers& readers, i64 tokens, Fill fill, i64 tasks, Task task) {
  bool is_filled = !readers.is_private();
  if (is_filled && !std::is_same_v<Fill, Filled>) team.each(tokens, fill);
  team.each(readers.adapter_tasks(), [&](i64 index) {
    if (!std::exchange(is_filled, true)) fill(0);
    readers.run_adapter_task(index, tokens);
  });
  team.each(tasks, [&](i64 index) {
    if (!std::exchange(is_filled, true)) fill(0);
    task(index);
  });
}

// What this thread will read first when one token is projected by these linears.
inline Upcoming first_reads(const Team& team, const Linear* linears, i64 count) {
  const Upcoming adapter =
      first_adapter_reads(team, count, [&](i64 i) -> const Linear& { return linears[i]; });
  if (adapter.streams) return adapter;
  i64 tasks = 0;
  for (i64 i = 0; i < count; ++i) tasks += one_token_tasks(linears[i].rows);
  i64 task = team.first_task(tasks);
  for (const Linear* linear = linears; linear < linears + count; task -= one_token_tasks(linear++->rows))
    if (task < one_token_tasks(linear->rows)) return PanelStreams::of_task(*linear, task).upcoming(*linear);
  return {};
}

// One thread's part in the matmuls.
class Multiplier {
 public:
  static constexpr int kSlots = 3;

  Multiplier() = default;
  Multiplier(Arena& arena, i64 tokens, i64 widest_input)
      : slot_size_(tokens * kStrip),
        sums_(arena.take_own<float>(kSlots * slot_size_)),
        expanded_(arena.take_own<u8>(expanded_bytes(widest_input))) {}

  // [tokens][32] outputs of one reader, which last until the slot is used again.
  float* strip(const Readers& readers, int index, i64 first_row, i64 tokens, int slot = 0,
               const Destinations& destinations = {}) const {
    float* sums = sums_ + slot * slot_size_;
    readers.strip(index, first_row, tokens, sums, expanded_, destinations);
    return sums;
  }

  static i64 tasks_of(const Linear& linear, i64 tokens) {
    return is_streamed(linear, tokens) ? one_token_tasks(linear.rows) : strips_in(linear.rows);
  }

  // One task of one reader. The outputs go sixteen at a time to emit(token, row, sums).
  template <class Emit>
  LB_INLINE void multiply(const Readers& readers, int index, i64 task, i64 tokens, Emit emit,
                          const Destinations& destinations) const {
    if (is_streamed(readers.linear(index), tokens)) {
      const PanelStreams panels = PanelStreams::of_task(readers.linear(index), task);
      float sums[kStreams * kLanes];
      readers.one_token(index, panels, sums);
      for (int s = 0; s < panels.count(); ++s) emit(0, panels.first_row(s), load(sums + s * kLanes));
      return;
    }
    const float* sums =
        strip(readers, index, task * kStrip, tokens, 0, destinations.from_column(task * kStrip));
    for (i64 token = 0; token < tokens; ++token)
      for (int half = 0; half < kStrip; half += kLanes, sums += kLanes)
        emit(token, task * kStrip + half, load(sums));
  }

  // Calls fill(token) to put each token into `readers`, and multiplies. The outputs go sixteen at a time to
  // emit(token, column, end, sums), where those from column `end` on have no meaning.
  template <class Fill, class Emit>
  void project(Team& team, const Readers& readers, i64 tokens, Fill fill, Emit emit,
               const Destinations& destinations) const {
    i64 tasks = 0;
    for (int index = 0; index < readers.count(); ++index) tasks += tasks_of(readers.linear(index), tokens);
    for_each_task(team, readers, tokens, fill, tasks, [&](i64 task) {
      int index = 0;
      i64 column = 0;
      for (; task >= tasks_of(readers.linear(index), tokens); ++index) {
        task -= tasks_of(readers.linear(index), tokens);
        column += readers.linear(index).rows;
      }
      const i64 end = column + readers.linear(index).rows;
      multiply(
          readers, index, task, tokens,
          [&](i64 token, i64 row, F sums) LB_LAMBDA { emit(token, column + row, end, sums); },
          destinations.from_column(column));
    });
  }

  // The same, with the outputs stored in rows of `stride` numbers, the readers' outputs side by side.
  template <class Fill>
  void project_to(Team& team, const Readers& readers, i64 tokens, Fill fill, Array out, i64 stride) const {
    auto emit = [&](i64 token, i64 column, i64 end, F sums)
                    LB_LAMBDA { store(advance(out, token * stride), column, end, sums); };
    project(team, readers, tokens, fill, emit, {{out}, stride});
  }

 private:
  static bool is_streamed(const Linear& linear, i64 tokens) { return tokens == 1 && linear.format != kDense; }

  i64 slot_size_ = 0;
  float* sums_ = nullptr;
  u8* expanded_ = nullptr;
};

inline Status run_linear(const Linear& linear, Array input, Array output, i64 tokens, int threads) {
  const i64 chunk = chunk_size(tokens);
  auto allocate = [&](Arena& arena, Readers& readers) {
    readers.allocate(arena, chunk);
    return Multiplier(arena, chunk, linear.cols);
  };
  Arena measure(0, threads);
  Readers measured(&linear, 1);
  allocate(measure, measured);
  const i64 scratch = Scratch::reserve(measure.used());
  if (!scratch) return kOutOfMemory;
  Team::run(threads, [&](Team& team) {
    Arena arena(scratch, threads, team.rank());
    Readers readers(&linear, 1);
    const Multiplier multiplier = allocate(arena, readers);
    for (i64 first = 0; first < tokens; first += chunk) {
      multiplier.project_to(
          team, readers, lesser(chunk, tokens - first),
          [&](i64 t) { readers.put(t, advance(input, (first + t) * linear.cols)); },
          advance(output, first * linear.rows), linear.rows);
    }
  });
  Scratch::trim();
  return kDone;
}

}  // namespace
}  // namespace lb
