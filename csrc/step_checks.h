// What `lb_step` requires of a stack and a step. The kernels rely on all of it.
#pragma once

#include "op_checks.h"

namespace lb {
namespace {

class StepChecks : public OpChecks {
 public:
  using OpChecks::OpChecks;

  void step_call(const Stack* stack, const Step* step) {
    if (!require(stack && step, kNullPointer)) return;
    check_stack(*stack);
    if (!status_) check_step(*stack, *step);
  }

 private:
  void check_stack(const Stack& stack) {
    require(is_size(stack.width) && within(stack.sublayer_count, 1, kMaxSublayers), kBadSize);
    require(stack.sublayers, kNullPointer);
    for (i64 i = 0; !status_ && i < stack.sublayer_count; ++i) {
      const Sublayer& sublayer = stack.sublayers[i];
      check_sublayer(sublayer, stack.width);
      const bool starts_layer = i == 0 || stack.sublayers[i - 1].ends_layer;
      require(!(starts_layer && sublayer.shares_input), kBadFlag);
      require(!(sublayer.ends_layer && sublayer.joins_next), kBadFlag);
      require(sublayer.ends_layer || i + 1 < stack.sublayer_count, kBadFlag);
    }
    require(within(stack.adds_positions, 0, bool(stack.embedding)), kBadFlag);
    check_norm(stack.final_norm);
    if (stack.head) check_linear(*stack.head, stack.head->rows, stack.width);
  }

  void check_sublayer(const Sublayer& sublayer, i64 width) {
    check_norm(sublayer.pre_norm);
    check_norm(sublayer.post_norm);
    check_norm(sublayer.sum_norm);
    check_norm(sublayer.joint_norm);
    check_flag(sublayer.joins_next);
    check_flag(sublayer.scale_is_gate);
    check_flag(sublayer.shares_input);
    check_flag(sublayer.ends_layer);
    check_flag(sublayer.is_shard);
    check_floats(sublayer.scale, sublayer.scale_is_gate);
    check_floats(sublayer.sum_scale, false);
    check_op(sublayer, width);
  }

  void check_step(const Stack& stack, const Step& step) {
    require(is_size(step.sequence_count), kBadSize);
    require(step.sequences, kNullPointer);
    i64 tokens = 0, sources = 0;
    for (i64 s = 0; !status_ && s < step.sequence_count; ++s) {
      if (!check_sequence(step.sequences[s])) return;
      if (stack.adds_positions) check_positions(step.sequences[s], stack.width);
      tokens += step.sequences[s].tokens;
      sources += step.sequences[s].source_tokens;
    }
    if (!require(is_size(tokens) && fits(tokens, stack.width), kBadSize)) return;
    check_floats(step.input, !stack.embedding);
    check_floats(step.output, !stack.head);
    check_floats(step.source, sources);
    check_floats(step.mlp_row_scale, false);
    check_floats(step.layer_inputs, step.layer_input_width);
    require(within(step.layer_input_width, 0, kMaxSize) && fits(tokens, step.layer_input_width), kBadSize);
    if (stack.embedding) {
      require(stack.embedding->cols == stack.width, kBadSize);
      check_lookup(*stack.embedding, stack.codebook, step.ids, tokens);
    }
    require(within(step.logit_count, 0, stack.head ? tokens : 0), kBadSize);
    require(!stack.head || fits(step.logit_count, stack.head->rows), kBadSize);
    require(step.logits || !step.logit_count, kNullPointer);
    check_indices(step.logit_tokens, step.logit_count, tokens);
    if (step.profile) {
      require(step.profile->room >= 0, kBadSize);
      require(step.profile->stages || !step.profile->room, kNullPointer);
    }
    check_op_inputs(stack, step, tokens, sources);
  }

  bool check_sequence(const Sequence& sequence) {
    require(within(sequence.tokens, 1, kMaxKeys) && within(sequence.past, 0, kMaxSize), kBadSize);
    require(within(sequence.source_tokens, 0, kMaxKeys) && within(sequence.source_past, 0, kMaxKeys),
            kBadSize);
    require(within(sequence.state_count, 0, kMaxSublayers) &&
                within(sequence.rotary_count, 0, kMaxSublayers) && within(sequence.rotary_row, 0, kMaxSize) &&
                within(sequence.visible_count, 0, kMaxSize) &&
                within(sequence.recurrent_state_count, 0, kMaxSublayers),
            kBadSize);
    require(sequence.states || !(sequence.state_count || sequence.source_past), kNullPointer);
    require(sequence.recurrent_states || !sequence.recurrent_state_count, kNullPointer);
    require(sequence.rotaries || !sequence.rotary_count, kNullPointer);
    return require(sequence.visible || !sequence.visible_count, kNullPointer);
  }

  void check_positions(const Sequence& sequence, i64 width) {
    if (!require(sequence.rotary_count > 0, kBadSize)) return;
    const Rotary& table = sequence.rotaries[0];
    require(table.dim == width && within(table.rows, sequence.rotary_row + sequence.tokens, kMaxSize),
            kBadSize);
    check_floats(table.cos, true);
  }

  void check_op_inputs(const Stack& stack, const Step& step, i64 tokens, i64 sources) {
    bool has_cross = false;
    for (i64 i = 0; !status_ && i < stack.sublayer_count; ++i) {
      const Sublayer& sublayer = stack.sublayers[i];
      require(!sublayer.is_shard || (step.partials && step.partial_count), kNullPointer);
      require(!(sublayer.is_shard && step.profile), kBadFlag);
      if (sublayer.op == kAttention) {
        const Attention& op = *sublayer.attention;
        require(sublayer.is_shard || !op.q_norm_width, kBadFlag);
        has_cross |= bool(op.cross);
        require(fits(tokens + sources, op.heads, op.head_dim), kBadSize);
        require(!op.cross || fits(sources, op.qkv[1].cols), kBadSize);
        for (i64 s = 0; !status_ && s < step.sequence_count; ++s) check_attending(op, step.sequences[s]);
      } else if (sublayer.op == kMlp && sublayer.mlp->takes_layer_input) {
        require(sublayer.mlp->layer_input_column + sublayer.mlp->down.cols <= step.layer_input_width,
                kBadSize);
      } else if (sublayer.op == kDeltaNet) {
        check_recurrent_states(step, sublayer.delta_net->state, snapshot_floats(*sublayer.delta_net));
      } else if (sublayer.op == kShortConv) {
        check_recurrent_states(step, sublayer.short_conv->state, snapshot_floats(*sublayer.short_conv));
      }
    }
    require(has_cross || !sources, kBadSize);
  }

  void check_recurrent_states(const Step& step, i64 index, i64 floats) {
    for (i64 s = 0; !status_ && s < step.sequence_count; ++s) {
      const Sequence& sequence = step.sequences[s];
      require(sequence.recurrent_states || !sequence.past, kNullPointer);
      if (!sequence.recurrent_states || !require(index < sequence.recurrent_state_count, kBadSize)) continue;
      const RecurrentState& state = sequence.recurrent_states[index];
      require(state.snapshots, kNullPointer);
      require(state.floats == floats && within(state.slots, 2, kMaxSize) && fits(state.slots, floats) &&
                  within(state.keep, 1, state.slots - 1) && within(state.origin, -kMaxSize, sequence.past),
              kBadSize);
    }
  }

  void check_attending(const Attention& op, const Sequence& sequence) {
    const Mask& mask = op.cross ? sequence.cross_mask : sequence.mask;
    require(within(mask.entries.dtype, kF32, kBool), kBadDType);
    require(mask.head_stride >= 0 && fits(mask.head_stride, op.heads), kBadSize);
    require(mask.token_stride >= 0 && fits(mask.token_stride, sequence.tokens), kBadSize);
    if (op.rope && !op.cross && sequence.rotary_count &&
        require(op.rotary < sequence.rotary_count, kBadSize)) {
      const Rotary& rotary = sequence.rotaries[op.rotary];
      require(op.angles == kPerPair ? within(rotary.dim, 1, op.head_dim / 2)
                                    : within(rotary.dim, 2, op.head_dim) && rotary.dim % 2 == 0,
              kBadSize);
      require(within(rotary.rows, sequence.rotary_row + sequence.tokens, kMaxSize), kBadSize);
      check_floats(rotary.cos, true);
      check_floats(rotary.sin, true);
    }
    const i64 past = op.cross ? sequence.source_past : sequence.past;
    const i64 added = op.cross ? sequence.source_tokens : sequence.tokens;
    require(past + added > 0, kBadSize);
    require(sequence.states || !(past || op.borrows), kNullPointer);
    if (sequence.states && require(op.state < sequence.state_count, kBadSize))
      check_state(op, sequence.states[op.state], past, added);
  }

  void check_state(const Attention& op, const KVState& state, i64 past, i64 added) {
    require(within(state.format, kCacheF32, kCacheInt4), kBadCacheFormat);
    require(state.keys && state.values, kNullPointer);
    require(state.heads == op.kv_heads && state.head_dim == op.head_dim, kBadSize);
    require(within(state.window, 0, op.cross ? 0 : kMaxSize), kBadSize);
    if (!require(within(state.origin, 0, op.cross ? 0 : past), kBadSize)) return;
    const i64 held = past - state.origin;
    const i64 in_view = state.window && state.window <= held ? state.window - 1 : held;
    require(within(state.capacity, in_view + added, kMaxSize) && in_view + added <= kMaxKeys, kBadSize);
    require(state.head_rows >= state.capacity && fits(state.head_rows, op.heads, op.head_dim), kBadSize);
    const i64 most_outliers = state.format >= kCacheInt8 ? kMaxOutliers : 0;
    if (!require(within(state.outlier_count, 0, most_outliers) && state.outlier_count % 2 == 0, kBadSize))
      return;
    check_indices(state.outliers, op.kv_heads * state.outlier_count, op.head_dim);
  }
};

}  // namespace
}  // namespace lb
