// Which experts each token goes to, and the tokens sorted by expert.
#pragma once

#include <algorithm>

#include "linear.h"

namespace lb {
namespace {

struct Choice {
  std::int32_t expert;
  float weight;
};

// Writes one token's `top_k` choices, in the order of the experts' numbers. Whatever the logits hold, these
// are different experts that exist. `scores` has room for twice the experts, in whole vectors.
inline void choose_experts(const Experts& op, const float* logits, float* scores, Choice* choices) {
  const i64 count = op.count;
  float* ranks = scores + round_up(count, kLanes);
  const F lowest = splat(-kInfinity);
  auto logits_at = [&](i64 e) LB_LAMBDA {
    return first_lanes(load(floats(logits), e, count) * float(op.logit_scale), count - e, lowest);
  };
  F tops = lowest, totals = zeros();
  for (i64 e = 0; e < count; e += kLanes) tops = max(tops, logits_at(e));
  const float top = max_of(tops);
  for (i64 e = 0; e < count; e += kLanes) {
    const F score = op.scoring == kSoftmax ? exp(logits_at(e) + -top) : sigmoid(logits_at(e));
    store(scores + e, score);
    totals = totals + score;
  }
  const float gain = op.scoring == kSoftmax ? 1 / sum_of(totals) : 1;
  for (i64 e = 0; e < count; e += kLanes) {
    store(scores + e, load(scores + e) * gain);
    const F rank = op.choice_bias.data ? load(scores + e) + load(op.choice_bias, e, count) : logits_at(e);
    // A NaN ranks last, so that only experts that are taken already have minus infinity.
    store(ranks + e, first_lanes(if_less(splat(-3e38f), rank, rank, splat(-3e38f)), count - e, lowest));
  }
  float total = 0;
  for (i64 k = 0; k < op.top_k; ++k) {
    F best = lowest;
    for (i64 e = 0; e < count; e += kLanes) best = max(best, load(ranks + e));
    const i64 expert = std::find(ranks, ranks + count - 1, max_of(best)) - ranks;
    ranks[expert] = -kInfinity;
    choices[k] = {std::int32_t(expert), scores[expert]};
    total += scores[expert];
  }
  std::sort(choices, choices + op.top_k, [](Choice a, Choice b) { return a.expert < b.expert; });
  const float scale = float(op.weight_scale) / (op.renormalizes ? total + 1e-20f : 1);
  for (Choice* each = choices; each < choices + op.top_k; ++each)
    each->weight *= op.expert_scales.data ? scale * scalar(op.expert_scales, each->expert) : scale;
}

// One token's visit to one expert.
struct Visit {
  std::int32_t token;
  float weight;
};

// Some of an expert's visits, which go through its matrices together. `room` is their place in the inputs.
struct Group {
  i64 expert, first_visit, visits, room;
};

// The visits of a chunk of tokens in the order of the experts, cut into groups and those into waves. Wave w
// has the experts whose first visit is among the `wave_visits_` from w times that on. So the number of waves
// is known beforehand, and no expert is in two.
class Schedule {
 public:
  Schedule() = default;
  Schedule(const Experts& op, i64 tokens, Arena& arena)
      : experts_(op.count),
        top_k_(op.top_k),
        wave_visits_(kWaveVisits * lesser(ceil_div(arena.threads(), 4), 16)),
        spare_(Input::spare_tokens(arena)),
        visits_(arena.take<Visit>(tokens * top_k_)),
        groups_(arena.take<Group>(experts_ + tokens * top_k_ / kMostChunkTokens + 1)),
        wave_starts_(arena.take<i64>(waves(tokens) + 1)),
        next_visit_(arena.take<i64>(experts_)) {}

  i64 waves(i64 tokens) const { return ceil_div(tokens * top_k_, wave_visits_); }

  // How many tokens' room the inputs of one wave may take.
  i64 most_room(i64 tokens) const {
    const i64 visits = lesser(tokens * top_k_, wave_visits_ + tokens);
    return visits + spare_ * (lesser(experts_, visits) + visits / kMostChunkTokens);
  }

  void make(const Choice* choices, i64 tokens) const {
    std::fill_n(next_visit_, experts_, 0);
    for (i64 i = 0; i < tokens * top_k_; ++i) ++next_visit_[choices[i].expert];
    i64 groups = 0, wave = 0, room = 0;
    for (i64 expert = 0, first = 0; expert < experts_; ++expert) {
      const i64 count = std::exchange(next_visit_[expert], first), size = chunk_size(count);
      for (; count && wave <= first / wave_visits_; room = 0) wave_starts_[wave++] = groups;
      for (i64 at = 0; at < count; at += size) {
        const i64 visits = lesser(size, count - at);
        groups_[groups++] = {expert, first + at, visits, room};
        room += visits + spare_;
      }
      first += count;
    }
    while (wave <= waves(tokens)) wave_starts_[wave++] = groups;
    for (i64 i = 0; i < tokens * top_k_; ++i)
      visits_[next_visit_[choices[i].expert]++] = {std::int32_t(i / top_k_), choices[i].weight};
  }

  const Group* groups(i64 wave) const { return groups_ + wave_starts_[wave]; }
  i64 group_count(i64 wave) const { return wave_starts_[wave + 1] - wave_starts_[wave]; }
  const Visit* visits(const Group& group) const { return visits_ + group.first_visit; }

 private:
  static constexpr i64 kWaveVisits = 256;  // For each four threads.

  i64 experts_ = 0, top_k_ = 0, wave_visits_ = 0, spare_ = 0;
  Visit* visits_ = nullptr;
  Group* groups_ = nullptr;
  i64 *wave_starts_ = nullptr, *next_visit_ = nullptr;
};

}  // namespace
}  // namespace lb
