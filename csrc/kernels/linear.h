// Whole matmuls, shared out over a team strip by strip.
#pragma once

#include "units.h"

namespace lb {
namespace {

// Tokens pass through the matmuls in equal chunks, small enough for their activations to stay in cache.
constexpr i64 kMostChunkTokens = 264;
constexpr i64 chunk_size(i64 tokens, i64 most = kMostChunkTokens) {
  return tokens <= most ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, most)), kDotTokens);
}

// Calls fill(token) to put each token into `readers`, and then runs tasks that multiply them. Private inputs
// are filled inside a task: a thread that gets no task may be late, and find their source overwritten.
template <class Fill, class Task, class Finish = Nothing>
void for_each_task(Team& team, const Readers& readers, i64 tokens, Fill fill, i64 tasks, Task task,
                   Finishing<Finish> finish = {}) {
  bool is_filled = !readers.is_private();
  if (is_filled && !std::is_same_v<Fill, Nothing>) team.each(tokens, fill);
  auto fill_own = [&] {
    for (i64 token = std::exchange(is_filled, true) ? tokens : 0; token < tokens; ++token) fill(token);
  };
  team.each(readers.adapter_tasks(), [&](i64 index) {
    fill_own();
    readers.run_adapter_task(index, tokens);
  });
  team.each(
      tasks,
      [&](i64 index) {
        fill_own();
        task(index);
      },
      finish);
}

// Fetches a strip's worth of a row. No hardware prefetcher follows a strip from one token's row to the next.
template <bool kToWrite = true>
LB_INLINE void fetch_strip(Array rows, i64 at) {
  for (int half = 0; half < kStrip; half += kLanes)
    (kToWrite ? prefetch_to_write : prefetch)(rows.data, (at + half) * size_of(rows.dtype));
}

// One thread's part in the matmuls.
class Multiplier {
 public:
  using Sums = float[kBatchTokens * kStrip];

  Multiplier() = default;
  // `slots` is how many strips are in use at once.
  Multiplier(Arena& arena, i64 widest_input, int slots = 1)
      : slot_bytes_(round_up(Strip::scratch_bytes(widest_input), kScratchAlignment)),
        scratch_(arena.take_own<u8>(slots * slot_bytes_)) {}

  // A strip of one reader, which lasts until the slot is used again.
  Strip strip(const Readers& readers, int index, i64 first_row, i64 tokens, int slot = 0) const {
    return readers.strip(index, first_row, tokens, scratch_ + slot * slot_bytes_);
  }

  // The outputs go sixteen at a time to emit(token, row, sums). Shortly before, fetch(token, row) may fetch
  // the memory that the strip from that row on will need.
  template <class Emit, class Fetch>
  static LB_INLINE void multiply(const Readers& readers, int index, Strip& strip, TokenRange tokens,
                                 Emit emit, Fetch fetch) {
    const i64 row = strip.first_row();
    readers.each_batch(tokens, [&](TokenRange batch) LB_LAMBDA {
      alignas(64) Sums sums;
      for (i64 t = 0; t < batch.count; ++t) fetch(batch.first + t, row);
      readers.multiply(index, strip, batch, sums);
      for (i64 t = 0; t < batch.count; ++t)
        for (int half = 0; half < kStrip; half += kLanes)
          emit(batch.first + t, row + half, load(sums + t * kStrip + half));
    });
  }

  // The outputs go sixteen at a time to emit(row, end, sums), where those from row `end` on have no meaning.
  template <class Emit>
  LB_INLINE void multiply_one(const Readers& readers, int index, bool has_streams, i64 task,
                              Emit emit) const {
    const Linear& linear = readers.linear(index);
    alignas(64) float sums[kStreams * kLanes] = {};
    i64 first, step = kLanes, count, end = linear.rows;
    if (linear.format == kDense) {
      const int rows = dense_task_rows(linear, has_streams);
      first = task * rows, count = panels_in(rows), end = lesser(end, first + rows);
      Strip own = strip(readers, index, first, 1);
      own.narrow(rows);
      readers.multiply(index, own, {0, 1}, sums);
    } else {
      const PanelStreams panels = PanelStreams::of_task({panels_in(linear.rows), has_streams}, task);
      first = panels.first_row(0), step = panels.step * kLanes, count = panels.count();
      readers.one_token(index, panels, sums);
    }
    for (i64 i = 0; i < count; ++i) emit(first + i * step, end, load(sums + i * kLanes));
  }

  // Calls fill(token) to put each token into `readers`, multiplies, and finishes. The readers' outputs lie
  // side by side, and go to emit(token, column, end, sums), where those from column `end` on have no meaning.
  template <class Fill, class Emit, class Fetch, class Finish = Nothing>
  void project(Team& team, const Readers& readers, i64 tokens, Fill fill, Emit emit, Fetch fetch,
               Finishing<Finish> finish = {}) const {
    const Units units(
        readers.count(), [&](i64 index) -> const Linear& { return readers.linear(index); }, tokens,
        team.shares());
    const StripTasks tasks(units.count(), tokens, tokens == 1 ? 1 : readers.batch(), team.shares());
    auto run = [&](i64 task) {
      const UnitPlace place = units.find(tasks.strip(task));
      const int index = place.linear;
      const i64 unit = place.unit, column = place.first_column, end = column + readers.linear(index).rows;
      auto emit_row = [=](i64 token, i64 row, F sums) LB_LAMBDA { emit(token, column + row, end, sums); };
      auto emit_one = [=](i64 row, i64 last, F sums)
                          LB_LAMBDA { emit(0, column + row, column + last, sums); };
      if (tokens == 1) return multiply_one(readers, index, units.has_streams(), unit, emit_one);
      Strip own = strip(readers, index, unit * kStrip, tasks.tokens(task).count);
      if (unit + 1 == units.in(index) && index + 1 < readers.count() &&
          readers.linear(index + 1).format == readers.linear(index).format)
        own.precede(readers.linear(index + 1), 0);
      if (team.is_last_task(task, tasks.count())) own.precede(team.upcoming);
      multiply(readers, index, own, tasks.tokens(task), emit_row,
               [=](i64 token, i64 row) LB_LAMBDA { fetch(token, column + row); });
    };
    for_each_task(team, readers, tokens, fill, tasks.count(), run, finish);
  }

  // The same, with the outputs stored in rows of `stride` numbers.
  template <class Fill>
  void project_to(Team& team, const Readers& readers, i64 tokens, Fill fill, Array out, i64 stride) const {
    project(
        team, readers, tokens, fill,
        [=](i64 token, i64 column, i64 end, F sums)
            LB_LAMBDA { store(advance(out, token * stride), column, end, sums); },
        [=](i64 token, i64 column) LB_LAMBDA { fetch_strip(out, token * stride + column); });
  }

 private:
  i64 slot_bytes_ = 0;
  u8* scratch_ = nullptr;
};

inline Status run_linear(const Linear& linear, Array input, Array output, i64 tokens, Cores cores) {
  const i64 chunk = chunk_size(tokens);
  auto allocate = [&](Arena& arena, Readers& readers) {
    readers.allocate(arena, chunk);
    return Multiplier(arena, linear.cols);
  };
  Arena measure(0, cores);
  Readers measured(&linear, 1);
  allocate(measure, measured);
  const i64 scratch = Scratch::reserve(measure.used());
  if (!scratch) return kOutOfMemory;
  Team::run(cores.threads, [&](Team& team) {
    Arena arena(scratch, cores, team.rank());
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
