// Whole matmuls, shared out over a team strip by strip.
#pragma once

#include "one_token.h"

namespace lb {
namespace {

// Tokens pass through the matmuls in equal chunks, small enough for their activations to stay in cache.
constexpr i64 chunk_size(i64 tokens) {
  constexpr i64 kMost = 264;
  return tokens <= kMost ? tokens : round_up(ceil_div(tokens, ceil_div(tokens, kMost)), kTileTokens);
}

constexpr i64 strips_in(i64 rows) { return ceil_div(rows, kStrip); }

// Each thread's memory for the strips in hand.
class Multiplier {
 public:
  static constexpr int kSlots = 3;

  Multiplier() = default;
  Multiplier(Arena& arena, int threads, i64 tokens, i64 widest_input)
      : slot_size_(tokens * kStrip),
        sums_(arena, threads, kSlots * slot_size_ * i64(sizeof(float))),
        expanded_(arena, threads, expanded_bytes(widest_input)) {}

  // [tokens][32] outputs of one reader, which last until this thread uses the slot again.
  float* strip(Team& team, const Readers& readers, int index, i64 first_row, i64 tokens, int slot = 0) const {
    float* sums = sums_.of<float>(team) + slot * slot_size_;
    multiply_strip(readers.linear(index), first_row, readers.input(index), tokens, sums,
                   expanded_.of<u8>(team));
    return sums;
  }

  // The outputs of `count` readers from `first_reader` on, side by side in rows of `stride` numbers.
  void project(Team& team, const Readers& readers, int count, i64 tokens, Array out, i64 stride,
               int first_reader = 0) const {
    auto streamed = [&](int index) { return tokens == 1 && readers.linear(index).format != kDense; };
    auto tasks_of = [&](int index) {
      const i64 rows = readers.linear(index).rows;
      return streamed(index) ? one_token_tasks(rows) : strips_in(rows);
    };
    i64 tasks = 0;
    for (int i = 0; i < count; ++i) tasks += tasks_of(first_reader + i);
    team.each(tasks, [&](i64 task) {
      int index = first_reader;
      i64 column = 0;
      for (; task >= tasks_of(index); ++index) {
        task -= tasks_of(index);
        column += readers.linear(index).rows;
      }
      if (streamed(index))
        return multiply_one_token(readers.linear(index), task, readers.input(index), advance(out, column));
      const i64 first = task * kStrip, rows = readers.linear(index).rows;
      const float* sums = strip(team, readers, index, first, tokens);
      for (i64 token = 0; token < tokens; ++token, sums += kStrip) {
        const Array row = advance(out, token * stride + column);
        store(row, first, rows, load(sums));
        store(row, first + kLanes, rows, load(sums + kLanes));
      }
    });
  }

 private:
  i64 slot_size_;
  PerThread sums_, expanded_;
};

inline Status run_linear(const Linear& linear, Array input, Array output, i64 tokens, int threads) {
  const i64 chunk = chunk_size(tokens);
  Readers readers;
  readers.add(linear);
  Multiplier multiplier;
  const bool fits = Arena::lay_out([&](Arena& arena) {
    readers.allocate(arena, chunk);
    multiplier = Multiplier(arena, threads, chunk, linear.cols);
  });
  if (!fits) return kOutOfMemory;
  Team::run(threads, [&](Team& team) {
    for (i64 first = 0; first < tokens; first += chunk) {
      const i64 count = lesser(chunk, tokens - first);
      team.each(count, [&](i64 t) { readers.put(t, advance(input, (first + t) * linear.cols)); });
      multiplier.project(team, readers, 1, count, advance(output, first * linear.rows), linear.rows);
    }
  });
  Arena::trim();
  return kDone;
}

}  // namespace
}  // namespace lb
