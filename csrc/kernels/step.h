// One step: the new tokens of a ragged batch go through a stack.
//
// A step is a list of parts: the embedding, each sublayer, the sum after each that is a shard, and the head.
// A part has `units` to `run` in order, and says how many `multiplies` they take. The parts take turns in the
// same scratch memory.
#pragma once

#include <new>

#include "attention.h"
#include "delta_net.h"
#include "ends.h"
#include "experts.h"
#include "mlp.h"
#include "short_conv.h"

namespace lb {
namespace {

template <class Part>
RankSum rank_sum_of(const Part&) {
  return {};
}
inline RankSum rank_sum_of(const AttentionSublayer& part) { return part.rank_sum(); }
inline RankSum rank_sum_of(const SummedShard& part) { return part.rank_sum(); }

// One thread's way through the parts of a step.
class Parts {
 public:
  Parts(const Stack& stack, const Step& step, Arena arena) : stack_(stack), step_(step), arena_(arena) {
    for (i64 s = 0; s < step.sequence_count; ++s) tokens_ += step.sequences[s].tokens;
    const i64 numbers = tokens_ * stack.width;
    output_ = step.output;
    if (!output_.data) output_.data = arena_.take<u8>(numbers * size_of(output_.dtype));
    bool has_long_layer = false, has_join = false;
    for (i64 i = 1; i < stack.sublayer_count; ++i) {
      has_long_layer |= !stack.sublayers[i - 1].ends_layer && !stack.sublayers[i].ends_layer;
      has_join |= bool(stack.sublayers[i - 1].joins_next);
    }
    rows_.partials = step.partials;
    rows_.joined = arena_.take<float>(has_join ? numbers : 0);
    within_layer_[0] = floats(arena_.take<float>(numbers));
    within_layer_[1] = floats(arena_.take<float>(has_long_layer ? numbers : 0));
    for (const Sublayer* each = stack.sublayers; each < stack.sublayers + stack.sublayer_count; ++each)
      if (each->op == kAttention)
        arrival_count_ = greater(arrival_count_, step.sequence_count * each->attention->kv_heads);
    arrivals_ = arena_.take<Arrivals>(arrival_count_);
    starts_ = arena_.take_own<SequenceStart>(step.sequence_count);
    if (arena.only_measures()) starts_ = nullptr;
    rows_.target = stack.embedding ? output_ : step.input;
  }

  // Before the first part. Each attention leaves them as it found them.
  void clear_arrivals() const {
    for (i64 i = 0; i < arrival_count_; ++i) new (arrivals_ + i) Arrivals(0);
  }

  bool done() const { return part_ > stack_.sublayer_count + 1; }
  i64 number() const { return number_; }

  // Calls body(part) on the current part, and returns the scratch bytes that it needs.
  template <class Body>
  i64 visit(Body body, const Team* team = nullptr) const {
    Arena arena = arena_;
    if (part_ == 0) {
      body(Embedding(stack_, step_, output_, tokens_));
    } else if (part_ > stack_.sublayer_count) {
      body(Head(stack_, step_, output_, arena));
    } else {
      const Sublayer& sublayer = stack_.sublayers[part_ - 1];
      auto frame = [&](Array row_scale) {
        const i64 skipped = unread_tokens(part_);
        HiddenRows rows = rows_;
        for (Array* each : {&rows.op_input, &rows.residual, &rows.target})
          if (each->data) *each = lb::advance(*each, skipped * stack_.width);
        SublayerFrame made(sublayer, rows, stack_.width, tokens_ - skipped, row_scale);
        if (team) made.next_reads = next_reads(*team);
        return made;
      };
      if (is_summing_) {
        const bool takes_row_scale = sublayer.op == kMlp || sublayer.op == kExperts;
        body(SummedShard(frame(takes_row_scale ? step_.mlp_row_scale : Array{}), arena, stack_.width));
        return arena.used();
      }
      switch (sublayer.op) {
        case kAttention:
          body(AttentionSublayer(*sublayer.attention, frame({}), arena, step_, starts_, arrivals_));
          break;
        case kMlp:
          body(MlpSublayer(*sublayer.mlp, frame(step_.mlp_row_scale), arena, step_));
          break;
        case kExperts:
          body(ExpertsSublayer(*sublayer.experts, frame(step_.mlp_row_scale), arena));
          break;
        case kDeltaNet:
          body(RecurrentSublayer<DeltaNetMixer>(*sublayer.delta_net, frame({}), arena, step_, starts_));
          break;
        case kShortConv:
          body(RecurrentSublayer<ShortConvMixer>(*sublayer.short_conv, frame({}), arena, step_, starts_));
          break;
      }
    }
    return arena.used();
  }

  void advance() {
    ++number_;
    const bool is_sublayer = part_ > 0 && part_ <= stack_.sublayer_count;
    is_summing_ = !is_summing_ && is_sublayer && stack_.sublayers[part_ - 1].is_shard;
    if (is_summing_ || ++part_ > stack_.sublayer_count) return;
    const Sublayer& sublayer = stack_.sublayers[part_ - 1];
    rows_.is_joined = part_ > 1 && stack_.sublayers[part_ - 2].joins_next;
    rows_.residual = rows_.target;
    if (!sublayer.shares_input) rows_.op_input = rows_.residual;
    if (sublayer.joins_next) return;
    // A sum never overwrites an input that the next sublayer may share.
    rows_.target =
        sublayer.ends_layer ? output_ : within_layer_[rows_.op_input.data == within_layer_[0].data];
  }

  void advance_to(i64 number) {
    while (number_ < number) advance();
  }

 private:
  // A last feed-forward leaves nothing in a state, so it skips the tokens before the first whose logits are
  // wanted, or all but one. It skips none if it reads rows other than the hidden ones, or sums over ranks.
  i64 unread_tokens(i64 part) const {
    if (part != stack_.sublayer_count || step_.output.data) return 0;
    const Sublayer& sublayer = stack_.sublayers[part - 1];
    const bool is_plain =
                   sublayer.op == kExperts || (sublayer.op == kMlp && !sublayer.mlp->takes_layer_input),
               is_joined = part > 1 && stack_.sublayers[part - 2].joins_next;
    if (!is_plain || is_joined || sublayer.is_shard || step_.mlp_row_scale.data) return 0;
    i64 first = tokens_ - 1;
    for (i64 i = 0; i < step_.logit_count; ++i) first = lesser(first, step_.logit_tokens[i]);
    return first;
  }

  // Also fetches the weights of the next norm, which are too small to be worth a stream.
  Upcoming next_reads(const Team& team) const {
    const bool is_last = part_ == stack_.sublayer_count;
    const i64 tokens = is_last ? step_.logit_count : tokens_ - unread_tokens(part_ + 1);
    if (!waits_for_weights(tokens)) return {};
    const Array norm = is_last ? stack_.final_norm.weight : stack_.sublayers[part_].pre_norm.weight;
    for (i64 at = 0; norm.data && at < stack_.width * size_of(norm.dtype); at += 64)
      prefetch_far(norm.data, at);
    if (is_last) return first_reads(team, stack_.head, tokens > 0, tokens);
    const Sublayer& next = stack_.sublayers[part_];
    switch (next.op) {
      case kAttention:
        return AttentionSublayer::first_reads(team, *next.attention, tokens);
      case kMlp:
        return Expansion::first_reads(team, *next.mlp, tokens);
      case kDeltaNet:
        return RecurrentSublayer<DeltaNetMixer>::first_reads(team, *next.delta_net, tokens);
      case kShortConv:
        return RecurrentSublayer<ShortConvMixer>::first_reads(team, *next.short_conv, tokens);
      case kExperts:
        break;
    }
    return {};
  }

  const Stack& stack_;
  const Step& step_;
  Arena arena_;
  i64 tokens_ = 0, number_ = 0, arrival_count_ = 0;
  i64 part_ = 0;  // It does not count the sums after shards.
  bool is_summing_ = false;
  Array output_, within_layer_[2];  // The second is only for a layer of more than two sublayers.
  HiddenRows rows_{};
  SequenceStart* starts_;
  Arrivals* arrivals_;
};

inline i64 run_step(const Stack& stack, const Step& step, i64 resume, Cores cores) {
  const int threads = cores.threads;
  constexpr double kSecondsBetweenPauses = 0.2, kMultipliesAtOnce = 1 << 30;
  constexpr i64 kUnitsPerPart = i64(1) << 46;  // `resume` is a part and a unit in one number.
  const i64 parts = stack.sublayer_count + 2;

  bool has_shards = false;
  for (i64 i = 0; i < stack.sublayer_count; ++i) has_shards |= bool(stack.sublayers[i].is_shard);
  if (has_shards) *step.partial_count = 0;

  // A step that resumes has its scratch memory already.
  i64 bytes = 0;
  double multiplies = 0;
  for (Parts each(stack, step, Arena(0, cores)); !resume && !each.done(); each.advance())
    bytes = greater(bytes, each.visit([&](const auto& part) { multiplies += part.multiplies(); }));
  const i64 scratch = Scratch::reserve(bytes);
  if (!scratch) return kOutOfMemory;
  if (!resume) Parts(stack, step, Arena(scratch, cores)).clear_arrivals();
  if (step.profile) step.profile->count = 0;

  // Runs the units from `first_unit` to `end_unit` of each part from `first` to `end`, on one team.
  auto run = [&](i64 first, i64 end, i64 first_unit, i64 end_unit) {
    Team::run(
        threads,
        [&](Team& team) {
          Parts each(stack, step, Arena(scratch, cores, team.rank()));
          for (each.advance_to(first); each.number() < end; each.advance()) {
            each.visit(
                [&](const auto& part) {
                  for (i64 unit = first_unit; unit < lesser(end_unit, part.units()); ++unit)
                    part.run(team, unit);
                },
                &team);
          }
        },
        step.profile);
  };

  if (step.profile || (!resume && !has_shards && multiplies <= kMultipliesAtOnce * threads)) {
    run(0, parts, 0, kUnitsPerPart);
  } else {
    const double start = seconds_now();
    Parts each(stack, step, Arena(0, cores));
    each.advance_to(resume / kUnitsPerPart);
    for (i64 unit = resume % kUnitsPerPart; !each.done(); each.advance(), unit = 0) {
      i64 units = 0, at_once = 1;
      RankSum sum;
      each.visit([&](const auto& part) {
        units = part.units();
        sum = rank_sum_of(part);
        if (part.multiplies() <= kMultipliesAtOnce * threads) at_once = units;
      });
      while (unit < units) {
        const i64 here = each.number() * kUnitsPerPart + unit;
        if (here != resume && unit == sum.unit) {
          *step.partial_count = sum.count;
          return here;
        }
        if (here != resume && seconds_now() - start > kSecondsBetweenPauses) return here;
        const i64 end = lesser(unit + at_once, unit < sum.unit ? sum.unit : units);
        run(each.number(), each.number() + 1, unit, end);
        unit = end;
      }
    }
  }
  Scratch::trim();
  return kDone;
}

}  // namespace
}  // namespace lb
