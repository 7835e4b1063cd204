// Linears that read the same activations. These are rounded once for all that agree on how.
#pragma once

#include <algorithm>

#include "adapters.h"
#include "one_token.h"

namespace lb {
namespace {

class Readers {
 public:
  Readers() = default;
  Readers(const Linear* linears, i64 count) {
    for (i64 i = 0; i < count; ++i) add(linears[i]);
  }

  void add(const Linear& linear) {
    linears_[count_] = &linear;
    slots_[count_++] = slot_for(linear);
    if (linear.adapter_count) float_slot_ = slot_for(linear.adapters[0].a);
  }

  // Preparing a few tokens is quicker than waiting for another thread to do it. So each thread then has a
  // private copy, unless the caller has enough work to share out.
  void allocate(Arena& arena, i64 tokens, bool shared = false) {
    is_private_ = tokens <= kMostPrivateTokens && !shared;
    tokens_ = tokens;
    for (int i = 0; i < distinct_; ++i) inputs_[i].allocate(arena, tokens, is_private_);
    for (int i = 0; float_slot_ >= 0 && i < count_; ++i) {
      i64 rank = 0;
      for (i64 n = 0; n < linears_[i]->adapter_count; ++n) rank += linears_[i]->adapters[n].a.rows;
      low_ranks_[i] = arena.take<float>(tokens * rank);
    }
  }

  // One expert's reader, which keeps its tokens in this one's room as `Input::part` does.
  Readers part(const Linear& linear, i64 first, i64 tokens) const {
    Readers made = *this;
    made.linears_[0] = &linear;
    made.inputs_[0] = inputs_[0].part(linear, first, tokens);
    return made;
  }

  bool is_private() const { return is_private_; }
  int count() const { return count_; }
  const Linear& linear(int index) const { return *linears_[index]; }
  const Input& input(int index) const { return inputs_[slots_[index]]; }

  void put(i64 token, Array from) const {
    for (int i = 0; i < distinct_; ++i) inputs_[i].put(token, from);
  }

  // Only for linears that `Input::takes_blocks`.
  void put_blocks(const float* values, const BlockRun& run) const {
    for (int i = 0; i < distinct_; ++i) inputs_[i].put_blocks(values, run);
  }

  // How many tokens make whole tiles, for the input with the highest.
  i64 batch() const {
    int highest = 0;
    for (int i = 1; i < count_; ++i)
      if (input(i).tile() > input(highest).tile()) highest = i;
    return input(highest).batch();
  }

  // Calls body(batch) on one batch of the tokens after another. Only there may strips be multiplied.
  template <class Body>
  LB_INLINE void each_batch(TokenRange tokens, Body body) const {
    const AmxInUse amx(
        std::any_of(inputs_, inputs_ + distinct_, [](const Input& each) { return each.is_for_amx(); }));
    const i64 size = batch(), end = tokens.first + tokens.count;
    for (i64 first = tokens.first; first < end; first += size)
      body(TokenRange{first, lesser(size, end - first)});
  }

  // The adapters' first matmuls are a stage of their own, before any outputs are asked for.
  i64 adapter_tasks() const {
    i64 tasks = 0;
    for (int i = 0; float_slot_ >= 0 && i < count_; ++i)
      each_adapter(i, [&](const LowRank& each) { tasks += each.tasks(); });
    return tasks;
  }

  void run_adapter_task(i64 task, i64 tokens) const {
    for (int i = 0; i < count_; ++i) {
      each_adapter(i, [&](const LowRank& each) {
        if (0 <= task && task < each.tasks()) each.compute(task, inputs_[float_slot_], tokens);
        task -= each.tasks();
      });
    }
  }

  Strip strip(int index, i64 first_row, i64 tokens, u8* scratch) const {
    each_adapter(index, [&](const LowRank& each) LB_LAMBDA { each.fetch(first_row, kStrip); });
    return Strip(linear(index), first_row, input(index), tokens, scratch);
  }

  // out[token][0..31] = the outputs of a strip of that linear.
  void multiply(int index, Strip& strip, TokenRange batch, float* out) const {
    strip.multiply(batch.first, batch.count, out);
    each_adapter(index, [&](const LowRank& each) {
      for (int half = 0; half < kStrip; half += kLanes)
        each.from_token(batch.first).add(strip.first_row() + half, batch.count, out + half);
    });
  }

  // Sixteen outputs of one linear for each stream. Not for kDense.
  void one_token(int index, PanelStreams panels, float* sums) const {
    each_adapter(index, [&](const LowRank& each) LB_LAMBDA {
      for (int s = 0; s < panels.count(); ++s) each.fetch(panels.first_row(s), kLanes);
    });
    multiply_one_token(linear(index), panels, input(index), sums);
    each_adapter(index, [&](const LowRank& each) {
      for (int s = 0; s < panels.count(); ++s) each.add(panels.first_row(s), 1, sums + s * kLanes);
    });
  }

 private:
  static constexpr int kMost = 4, kMostPrivateTokens = 4;

  int slot_for(const Linear& linear) {
    const Input input(linear);
    int slot = 0;
    while (slot < distinct_ && !inputs_[slot].serves(input)) ++slot;
    if (slot == distinct_) inputs_[distinct_++] = input;
    return slot;
  }

  template <class Body>
  LB_INLINE void each_adapter(int index, Body body) const {
    const Linear& own = linear(index);
    for (i64 n = 0, at = 0; n < own.adapter_count; at += tokens_ * own.adapters[n++].a.rows)
      body(LowRank(own.adapters[n], low_ranks_[index] + at));
  }

  const Linear* linears_[kMost] = {};
  float* low_ranks_[kMost] = {};
  Input inputs_[kMost + 1];  // Adapters read floats, whatever the linears read.
  int slots_[kMost] = {}, count_ = 0, distinct_ = 0, float_slot_ = -1;
  i64 tokens_ = 0;
  bool is_private_ = false;
};

}  // namespace
}  // namespace lb
