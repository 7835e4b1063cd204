// What `lb_step` requires of a stack and a step. The kernels rely on all of it.
#pragma once

#include "checks.h"

namespace lb {
namespace {

class StepChecks : public Checks {
 public:
  using Checks::Checks;

  void step_call(const Stack* stack, const Step* step) {
    if (!require(stack && step, kNullPointer)) return;
    check_stack(*stack);
    if (!status_) check_step(*stack, *step);
  }

 private:
  static constexpr i64 kMaxSublayers = 1 << 16;

  void check_norm(const Norm& norm) {
    require(within(norm.kind, kNoNorm, kLayerNorm), kBadNorm);
    check_floats(norm.weight, false);
    check_floats(norm.bias, false);
  }

  void check_stack(const Stack& stack) {
    require(is_size(stack.width) && within(stack.sublayer_count, 1, kMaxSublayers), kBadSize);
    require(stack.sublayers, kNullPointer);
    for (i64 i = 0; !status_ && i < stack.sublayer_count; ++i) {
      const Sublayer& sublayer = stack.sublayers[i];
      check_sublayer(sublayer, stack.width);
      const bool starts_layer = i == 0 || stack.sublayers[i - 1].ends_layer;
      require(!(starts_layer && sublayer.shares_input), kBadFlag);
      require(sublayer.ends_layer || i + 1 < stack.sublayer_count, kBadFlag);
    }
    check_norm(stack.final_norm);
    if (stack.head) check_linear(*stack.head, stack.head->rows, stack.width);
  }

  void check_sublayer(const Sublayer& sublayer, i64 width) {
    check_norm(sublayer.pre_norm);
    check_norm(sublayer.post_norm);
    check_norm(sublayer.sum_norm);
    check_flag(sublayer.scale_is_gate);
    check_flag(sublayer.shares_input);
    check_flag(sublayer.ends_layer);
    check_floats(sublayer.scale, sublayer.scale_is_gate);
    switch (sublayer.op) {
      case kAttention:
        if (require(sublayer.attention, kNullPointer)) check_attention(*sublayer.attention, width);
        return;
      case kMlp:
        if (require(sublayer.mlp, kNullPointer)) check_mlp(*sublayer.mlp, width);
        return;
    }
    require(false, kBadOp);
  }

  void check_attention(const Attention& op, i64 width) {
    check_flag(op.cross);
    check_flag(op.qk_norm_spans_heads);
    require(within(op.causal, 0, !op.cross), kBadFlag);
    check_norm(op.q_norm);
    check_norm(op.k_norm);
    require(op.qkv_count == 3 || (op.qkv_count == 1 && !op.cross), kBadSize);
    require(is_size(op.heads) && is_size(op.kv_heads) && op.heads % op.kv_heads == 0, kBadSize);
    if (!require(within(op.head_dim, 1, kMaxHeadDim) && op.window >= 0 && op.rotary >= 0, kBadSize)) return;
    const i64 q_width = op.heads * op.head_dim, kv_width = op.kv_heads * op.head_dim;
    check_linear(op.qkv[0], op.qkv_count == 1 ? q_width + 2 * kv_width : q_width, width);
    for (i64 i = 1; i < op.qkv_count; ++i)
      check_linear(op.qkv[i], kv_width, op.cross ? op.qkv[1].cols : width);
    check_linear(op.out, width, q_width);
  }

  void check_mlp(const Mlp& op, i64 width) {
    const i64 inner = op.down.cols;
    require(within(op.gate_kind, kNoGate, kPackedGate), kBadGate);
    require(within(op.activation, kSilu, kGeluTanh), kBadActivation);
    if (!require(is_size(inner), kBadSize)) return;
    if (op.gate_kind == kOwnGate) check_linear(op.gate, inner, width);
    check_linear(op.up, op.gate_kind == kPackedGate ? 2 * inner : inner, width);
    check_linear(op.down, width, inner);
  }

  void check_step(const Stack& stack, const Step& step) {
    require(is_size(step.sequence_count), kBadSize);
    require(step.sequences, kNullPointer);
    i64 tokens = 0, sources = 0;
    for (i64 s = 0; !status_ && s < step.sequence_count; ++s) {
      if (!check_sequence(step.sequences[s])) return;
      tokens += step.sequences[s].tokens;
      sources += step.sequences[s].source_tokens;
    }
    if (!require(is_size(tokens) && fits(tokens, stack.width), kBadSize)) return;
    check_floats(step.input, !stack.embedding);
    check_floats(step.output, !stack.head);
    check_floats(step.source, sources);
    check_floats(step.mlp_row_scale, false);
    if (stack.embedding) {
      require(stack.embedding->cols == stack.width, kBadSize);
      check_lookup(*stack.embedding, stack.codebook, step.ids, tokens);
    }
    require(within(step.logit_count, 0, stack.head ? tokens : 0), kBadSize);
    require(!stack.head || fits(step.logit_count, stack.head->rows), kBadSize);
    require(step.logits || !step.logit_count, kNullPointer);
    check_indices(step.logit_tokens, step.logit_count, tokens);
    check_attention_inputs(stack, step, tokens, sources);
  }

  bool check_sequence(const Sequence& sequence) {
    require(within(sequence.tokens, 1, kMaxKeys) && within(sequence.past, 0, kMaxSize), kBadSize);
    require(within(sequence.source_tokens, 0, kMaxKeys) && within(sequence.source_past, 0, kMaxKeys),
            kBadSize);
    require(within(sequence.state_count, 0, kMaxSublayers) &&
                within(sequence.rotary_count, 0, kMaxSublayers) && within(sequence.rotary_row, 0, kMaxSize) &&
                within(sequence.visible_count, 0, kMaxSize),
            kBadSize);
    require(sequence.states || !(sequence.state_count || sequence.past || sequence.source_past),
            kNullPointer);
    require(sequence.rotaries || !sequence.rotary_count, kNullPointer);
    return require(sequence.visible || !sequence.visible_count, kNullPointer);
  }

  void check_attention_inputs(const Stack& stack, const Step& step, i64 tokens, i64 sources) {
    bool has_cross = false;
    for (i64 i = 0, index = 0; !status_ && i < stack.sublayer_count; ++i) {
      if (stack.sublayers[i].op != kAttention) continue;
      const Attention& op = *stack.sublayers[i].attention;
      has_cross |= bool(op.cross);
      require(fits(tokens + sources, op.heads, op.head_dim), kBadSize);
      require(!op.cross || fits(sources, op.qkv[1].cols), kBadSize);
      for (i64 s = 0; !status_ && s < step.sequence_count; ++s) check_attending(op, step.sequences[s], index);
      ++index;
    }
    require(has_cross || !sources, kBadSize);
  }

  // `index` counts the stack's attention sublayers.
  void check_attending(const Attention& op, const Sequence& sequence, i64 index) {
    const Mask& mask = op.cross ? sequence.cross_mask : sequence.mask;
    require(within(mask.entries.dtype, kF32, kBool), kBadDType);
    require(mask.head_stride >= 0 && fits(mask.head_stride, op.heads), kBadSize);
    require(mask.token_stride >= 0 && fits(mask.token_stride, sequence.tokens), kBadSize);
    if (!op.cross && sequence.rotary_count && require(op.rotary < sequence.rotary_count, kBadSize)) {
      const Rotary& rotary = sequence.rotaries[op.rotary];
      require(within(rotary.dim, 2, op.head_dim) && rotary.dim % 2 == 0, kBadSize);
      require(within(rotary.rows, sequence.rotary_row + sequence.tokens, kMaxSize), kBadSize);
      check_floats(rotary.cos, true);
      check_floats(rotary.sin, true);
    }
    const i64 past = op.cross ? sequence.source_past : sequence.past;
    const i64 added = op.cross ? sequence.source_tokens : sequence.tokens;
    require(past + added > 0, kBadSize);
    if (sequence.states && require(index < sequence.state_count, kBadSize))
      check_state(op, sequence.states[index], past, added);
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
