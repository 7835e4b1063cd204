// The two ends of a language model: token ids to hidden states, and hidden states to logits.
#pragma once

#include "gather.h"
#include "linear.h"

namespace lb {
namespace {

class Embedding {
 public:
  Embedding(const Stack& stack, const Step& step, Array hidden, i64 tokens)
      : stack_(stack), step_(step), hidden_(hidden), tokens_(stack.embedding ? tokens : 0) {}

  i64 units() const { return tokens_ > 0; }
  double multiplies() const { return double(tokens_) * double(stack_.width); }

  void run(Team& team, i64) const {
    const i64 width = stack_.width;
    team.each(tokens_, [&](i64 t) {
      const Array row = advance(hidden_, t * width);
      look_up(*stack_.embedding, stack_.codebook, step_.ids[t], row);
      for (i64 i = 0; i < width; i += kLanes)
        store(row, i, width, load(row, i, width) * float(stack_.embedding_scale));
    });
    if (stack_.adds_positions) team.each(1, [&](i64) { add_positions(); });
  }

 private:
  void add_positions() const {
    const i64 width = stack_.width;
    Array row = hidden_;
    for (const Sequence* each = step_.sequences; each < step_.sequences + step_.sequence_count; ++each) {
      const Array positions = advance(each->rotaries[0].cos, each->rotary_row * width);
      const i64 count = each->tokens * width;
      for (i64 i = 0; i < count; i += kLanes)
        store(row, i, count, load(row, i, count) + load(positions, i, count));
      row = advance(row, count);
    }
  }

  const Stack& stack_;
  const Step& step_;
  Array hidden_;
  i64 tokens_;
};

// Every result is rounded to the step's dtype, as it is between the modules of the stock model.
class Head {
 public:
  Head(const Stack& stack, const Step& step, Array hidden, Arena& arena)
      : stack_(stack),
        step_(step),
        hidden_(hidden),
        chunk_(chunk_size(step.logit_count)),
        readers_(stack.head, step.logit_count > 0),
        multiplier_(arena, stack.width),
        row_(arena.take_own<float>(round_up(stack.width, kLanes))) {
    readers_.allocate(arena, chunk_);
  }

  i64 units() const { return chunk_ ? ceil_div(step_.logit_count, chunk_) : 0; }
  double multiplies() const {
    return chunk_ ? double(step_.logit_count) * double(stack_.head->rows) * double(stack_.width) : 0;
  }

  void run(Team& team, i64 unit) const {
    const i64 first = unit * chunk_, width = stack_.width, vocabulary = stack_.head->rows;
    const float cap = float(stack_.logit_softcap), divisor = float(stack_.logit_divisor);
    auto rounded = [&](F values) LB_LAMBDA { return rounded_to(hidden_.dtype, values); };
    auto put_normed = [&](i64 t) {
      read_row(row_, advance(hidden_, step_.logit_tokens[first + t] * width), width);
      normalize(row_, width, stack_.final_norm);
      for (i64 i = 0; i < width; i += kLanes) store(row_ + i, rounded(load(row_ + i)));
      readers_.put(t, floats(row_));
    };
    auto store_logits = [&](i64 t, i64 column, i64 end, F sums) {
      F logits = rounded(sums);
      if (divisor != 1) logits = rounded(logits / splat(divisor));
      if (cap) logits = rounded(rounded(tanh(rounded(logits / splat(cap)))) * cap);
      store(floats(step_.logits + (first + t) * vocabulary), column, end, logits);
    };
    auto fetch = [&](i64 t, i64 column)
                     LB_LAMBDA { fetch_strip(floats(step_.logits), (first + t) * vocabulary + column); };
    auto find_best = [&](i64 t) {
      step_.best[first + t] = first_largest(step_.logits + (first + t) * vocabulary, vocabulary);
    };
    const i64 count = lesser(chunk_, step_.logit_count - first);
    multiplier_.project(team, readers_, count, put_normed, store_logits, fetch,
                        Finishing{step_.best && count == 1, [&] { find_best(0); }});
    if (step_.best && count > 1) team.each(count, find_best);
  }

 private:
  static i64 first_largest(const float* row, i64 count) {
    constexpr i64 kRun = 16 * kLanes;
    const F lowest = splat(-kInfinity);
    float largest = -kInfinity;
    i64 best = 0;
    F poison = zeros();
    for (i64 first = 0; first < count; first += kRun) {
      F top = lowest;
      for (i64 i = first; i < lesser(first + kRun, count); i += kLanes) {
        const F values = load(floats(row), i, count);
        poison = poison + abs(values);
        top = max(top, i + kLanes <= count ? values : first_lanes(values, count - i, lowest));
      }
      if (const float here = max_of(top); here > largest) largest = here, best = first;
    }
    if (std::isnan(sum_of(poison))) return -1;
    while (best + 1 < count && row[best] != largest) ++best;
    return best;
  }

  const Stack& stack_;
  const Step& step_;
  Array hidden_;
  i64 chunk_;
  Readers readers_;
  Multiplier multiplier_;
  float* row_;
};

}  // namespace
}  // namespace lb
