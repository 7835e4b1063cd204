// A mixture of experts. The tokens are sorted by expert, so that each expert is read once.
//
// How many tasks a stage has never depends on the routing, and the routing is read only inside tasks: a late
// thread may find that memory reused. A token sums its experts in the order of their numbers, so its result
// does not depend on the other tokens.
#pragma once

#include "expansion.h"
#include "routing.h"
#include "sublayer.h"

namespace lb {
namespace {

class ExpertsSublayer {
 public:
  ExpertsSublayer(const Experts& op, SublayerFrame frame, Arena& arena)
      : op_(op),
        frame_(frame),
        chunk_(chunk_size(frame.tokens, kMostTokens)),
        width_(op.first.up.cols),
        stride_(strips_in(width_) * kStrip + kLanes),
        logit_stride_(strips_in(op.count) * kStrip),
        router_(&op.router, 1),
        up_(&op.first.up, 1),
        down_(&op.first.down, 1),
        rounded_(op.first.up),
        schedule_(op, chunk_, arena) {
    const bool is_one = frame.tokens == 1;
    frame_.allocate(arena);
    router_.allocate(arena, frame.chunk);
    up_.allocate(arena, is_one ? 1 : schedule_.most_room(chunk_), /*shared=*/!is_one);
    down_.allocate(arena, is_one ? op.top_k : schedule_.most_room(chunk_), /*shared=*/true);
    multiplier_ = Multiplier(arena, greater(width_, op.first.down.cols), Expansion::kSlots);
    logits_ = arena.take<float>(frame.chunk * logit_stride_);
    scores_ = arena.take_own<float>(2 * logit_stride_);
    choices_ = is_one ? arena.take_own<Choice>(op.top_k) : arena.take<Choice>(chunk_ * op.top_k);
    rounded_.allocate_rows(arena, is_one ? 0 : chunk_);
    sums_ = arena.take<float>((is_one ? op.top_k : chunk_) * stride_);
  }

  i64 units() const { return frame_.tokens == 1 ? 1 : ceil_div(frame_.tokens, chunk_) * units_per_chunk(); }
  double multiplies() const {
    return 3. * double(frame_.tokens * op_.top_k) * double(width_) * double(op_.first.down.cols);
  }

  void run(Team& team, i64 unit) const {
    if (frame_.tokens == 1) return run_one_token(team);
    const i64 first = unit / units_per_chunk() * chunk_, count = lesser(chunk_, frame_.tokens - first);
    const i64 wave = unit % units_per_chunk() - 1;
    if (wave < 0) {
      route(team, first, count);
    } else if (wave < schedule_.waves(count)) {
      run_wave(team, wave, count);
    } else if (wave == schedule_.waves(chunk_)) {
      team.each(count, [&](i64 t) { frame_.add_row(first + t, sums_ + t * stride_); });
    }
  }

 private:
  static constexpr i64 kMostTokens = 8 * kMostChunkTokens;

  i64 units_per_chunk() const { return schedule_.waves(chunk_) + 2; }

  static void skip_experts(Linear& linear, i64 count) {
    if (linear.format == kDense) linear.weight = advance(linear.weight, count * linear.rows * linear.cols);
    with_codec(linear.format, [&](auto codec) {
      linear.weight.data = panel_of<decltype(codec)>(linear, count * ceil_div(linear.rows, kLanes));
    });
    if (linear.bias.data) linear.bias = advance(linear.bias, count * linear.rows);
  }

  Mlp expert(i64 number) const {
    Mlp made = op_.first;
    skip_experts(made.up, number);
    skip_experts(made.down, number);
    if (is_rotated(made.down.format)) made.down.input_scale += number * made.down.cols;
    return made;
  }

  void score(Team& team, i64 first, i64 count) const {
    auto put_normed = [&](i64 t) {
      router_.put(
          t, op_.router_norm.kind ? frame_.normed(first + t, op_.router_norm) : frame_.normed(first + t));
    };
    multiplier_.project_to(team, router_, count, put_normed, floats(logits_), logit_stride_);
  }

  void route(Team& team, i64 first, i64 count) const {
    for (i64 at = 0; at < count; at += frame_.chunk) {
      const i64 here = lesser(frame_.chunk, count - at);
      score(team, first + at, here);
      auto choose = [&](i64 t) {
        choose_experts(op_, logits_ + t * logit_stride_, scores_, choices_ + (at + t) * op_.top_k);
        rounded_.put(at + t, frame_.normed(first + at + t));
        std::fill_n(sums_ + (at + t) * stride_, stride_, 0.f);
      };
      team.each(here, choose, Finishing{at + here == count, [&] { schedule_.make(choices_, count); }});
    }
  }

  // Calls body(group, item) for items 0 to items(group) - 1 of each of a wave's groups.
  template <class Items, class Body>
  void each_item(Team& team, i64 wave, Items items, Body body) const {
    const i64 tasks = 32 * team.shares();
    team.each(tasks, [&](i64 task) {
      const Group *group = schedule_.groups(wave), *end = group + schedule_.group_count(wave);
      i64 total = 0;
      for (const Group* each = group; each < end; ++each) total += items(*each);
      for (i64 item = task * total / tasks, before = 0; item < (task + 1) * total / tasks; ++item) {
        while (item - before >= items(*group)) before += items(*group++);
        body(*group, item - before);
      }
    });
  }

  void run_wave(Team& team, i64 wave, i64 tokens) const {
    each_item(
        team, wave, [](const Group& group) { return group.visits; },
        [&](const Group& group, i64 t) {
          const Visit* visit = schedule_.visits(group) + t;
          if (t + 1 < group.visits) rounded_.fetch_row(visit[1].token);
          up_.input(0).part(op_.first.up, group.room, group.visits).copy(t, rounded_, visit->token);
        });
    each_item(
        team, wave, [&](const Group&) { return strips_in(op_.first.down.cols); },
        [&](const Group& group, i64 strip) {
          const Mlp own = expert(group.expert);
          const Readers up = up_.part(own.up, group.room, group.visits),
                        down = down_.part(own.down, group.room, group.visits);
          Expansion{own, up, down, multiplier_}.run(strip, {0, group.visits});
        });
    // A task owns some columns of some tokens' sums, and takes them through one expert after another.
    const i64 strips = strips_in(width_), columns = lesser(strips, 4 * team.shares());
    const StripTasks tasks(columns, tokens, 1, team.shares());
    team.each(tasks.count(), [&](i64 task) {
      const Group *groups = schedule_.groups(wave), *end = groups + schedule_.group_count(wave);
      const i64 part = tasks.strip(task);
      for (const Group* group = groups; group < end; ++group)
        add_outputs(*group, group + 1 < end ? group + 1 : nullptr, tasks.tokens(task),
                    part * strips / columns, (part + 1) * strips / columns);
    });
  }

  void add_outputs(const Group& group, const Group* next, TokenRange tokens, i64 first_strip,
                   i64 end_strip) const {
    const Visit* const visits = schedule_.visits(group);
    auto find = [&](i64 token) {
      return std::partition_point(visits, visits + group.visits,
                                  [&](Visit each) { return each.token < token; }) -
             visits;
    };
    const i64 first = find(tokens.first), count = find(tokens.first + tokens.count) - first, stride = stride_;
    const Mlp own = expert(group.expert);
    const Readers down = down_.part(own.down, group.room, group.visits);
    float* const sums = sums_;
    auto add = [=](i64 t, i64 column, F outputs) LB_LAMBDA {
      float* at = sums + visits[t].token * stride + column;
      store(at, fma(outputs, splat(visits[t].weight), load(at)));
    };
    auto fetch = [=](i64 t, i64 column)
                     LB_LAMBDA { fetch_strip(floats(sums), visits[t].token * stride + column); };
    for (i64 number = first_strip; count && number < end_strip; ++number) {
      Strip strip = multiplier_.strip(down, 0, number * kStrip, count);
      if (next && number + 1 == end_strip) strip.precede(expert(next->expert).down, first_strip * kStrip);
      Multiplier::multiply(down, 0, strip, {first, count}, add, fetch);
    }
  }

  // Each thread makes the choices for itself, and each chosen expert's output gets a row of the sums.
  void run_one_token(Team& team) const {
    score(team, 0, 1);
    bool has_chosen = false;
    auto chosen = [&](i64 k) {
      if (!std::exchange(has_chosen, true)) choose_experts(op_, logits_, scores_, choices_);
      return choices_[k];
    };
    const StreamTasks streams = Expansion::stream_tasks(op_.first, team.shares(), op_.top_k);
    const bool down_has_streams = StreamTasks::suit(op_.top_k * panels_in(width_), team.shares());
    const i64 up_tasks = Expansion::one_token_tasks(op_.first, streams),
              down_tasks = one_token_units(op_.first.down, down_has_streams);
    auto put_normed = [&](i64) { up_.put(0, frame_.normed(0)); };
    for_each_task(team, up_, 1, put_normed, op_.top_k * up_tasks, [&](i64 task) {
      const Mlp own = expert(chosen(task / up_tasks).expert);
      const Readers up = up_.part(own.up, 0, 1), down = down_.part(own.down, task / up_tasks, 1);
      Expansion{own, up, down, multiplier_}.run_one_token(streams, task % up_tasks);
    });
    team.upcoming = frame_.next_reads;
    auto project = [&](i64 task) {
      const i64 k = task / down_tasks;
      const Mlp own = expert(chosen(k).expert);
      auto keep = [&](i64 row, i64 end, F sums)
                      LB_LAMBDA { store(floats(sums_ + k * stride_), row, end, sums); };
      multiplier_.multiply_one(down_.part(own.down, k, 1), 0, down_has_streams, task % down_tasks, keep);
    };
    auto add_up = [&] {
      for (i64 k = 0; k < op_.top_k; ++k) {
        const F weight = splat(chosen(k).weight);
        for (i64 i = 0; i < width_; i += kLanes)
          store(sums_ + i,
                fma(load(floats(sums_ + k * stride_), i, width_), weight, k ? load(sums_ + i) : zeros()));
      }
      frame_.add_row(0, sums_);
    };
    team.each(op_.top_k * down_tasks, project, Finishing{true, add_up});
  }

  const Experts& op_;
  SublayerFrame frame_;
  i64 chunk_, width_, stride_, logit_stride_;
  Readers router_, up_, down_;
  Input rounded_;  // Each token is rounded once, and copied for each of its experts.
  Schedule schedule_;
  Multiplier multiplier_;
  Choice* choices_;
  float *logits_, *scores_, *sums_;
};

}  // namespace
}  // namespace lb
