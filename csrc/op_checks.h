// What `lb_step` requires of each op of a stack. The kernels rely on all of it.
#pragma once

#include <initializer_list>

#include "checks.h"

namespace lb {
namespace {

class OpChecks : public Checks {
 public:
  using Checks::Checks;

 protected:
  static constexpr i64 kMaxSublayers = 1 << 16, kMaxHeads = 1 << 16;

  void check_norm(const Norm& norm) {
    require(within(norm.kind, kNoNorm, kLayerNorm), kBadNorm);
    check_floats(norm.weight, false);
    check_floats(norm.bias, false);
  }

  void check_op(const Sublayer& sublayer, i64 width) {
    switch (sublayer.op) {
      case kAttention:
        if (require(sublayer.attention, kNullPointer)) check_attention(*sublayer.attention, width);
        return;
      case kMlp:
        if (require(sublayer.mlp, kNullPointer)) check_mlp(*sublayer.mlp, width);
        return;
      case kExperts:
        if (require(sublayer.experts, kNullPointer)) check_experts(*sublayer.experts, width);
        return;
      case kDeltaNet:
        if (require(sublayer.delta_net, kNullPointer)) check_delta_net(*sublayer.delta_net, width);
        return;
      case kShortConv:
        if (require(sublayer.short_conv, kNullPointer)) check_short_conv(*sublayer.short_conv, width);
        return;
    }
    require(false, kBadOp);
  }

 private:
  void check_attention(const Attention& op, i64 width) {
    check_flag(op.cross);
    check_flag(op.qk_norm_spans_heads);
    require(within(op.causal, 0, !op.cross) && within(op.borrows, 0, !op.cross), kBadFlag);
    require(within(op.gated, 0, !op.qk_norm_spans_heads), kBadFlag);
    require(within(op.rope, kNoRope, kRopeNeighbours) && within(op.angles, kPerChannel, kPerPairTwice),
            kBadFlag);
    check_norm(op.q_norm);
    check_norm(op.k_norm);
    check_norm(op.v_norm);
    check_floats(op.sinks, false);
    require(within(op.qkv_count, op.cross ? 3 : 1, op.borrows ? 1 : 3), kBadSize);
    require(is_size(op.heads) && is_size(op.kv_heads) && op.heads % op.kv_heads == 0, kBadSize);
    require(within(op.window, 0, kMaxSize) && op.rotary >= 0 && op.state >= 0, kBadSize);
    if (!require(within(op.head_dim, 1, kMaxHeadDim), kBadSize)) return;
    const i64 q_width = op.heads * op.head_dim, kv_width = op.kv_heads * op.head_dim;
    if (op.q_norm_width || op.k_norm_width) {
      require(is_size(op.q_norm_width) && is_size(op.k_norm_width), kBadSize);
      require(op.qk_norm_spans_heads && !op.cross && !op.borrows && op.qkv_count != 2, kBadFlag);
      require(op.q_norm.kind == kRmsNorm && op.k_norm.kind == kRmsNorm, kBadNorm);
    }
    const bool is_packed = op.qkv_count == 1 && !op.borrows;
    check_linear(op.qkv[0], (1 + op.gated) * q_width + (is_packed ? 2 * kv_width : 0), width);
    for (i64 i = 1; i < op.qkv_count; ++i)
      check_linear(op.qkv[i], kv_width, op.cross ? op.qkv[1].cols : width);
    check_linear(op.out, width, q_width);
  }

  void check_mlp(const Mlp& op, i64 width) {
    const i64 inner = op.down.cols;
    require(within(op.gate_kind, kNoGate, kInterleavedGate) && (op.gate_kind || !op.limit), kBadGate);
    require(within(op.activation, kSilu, kReluSquared), kBadActivation);
    require(within(op.takes_layer_input, 0, !op.gate_kind), kBadFlag);
    if (!require(is_size(inner) && within(op.layer_input_column, 0, kMaxSize), kBadSize)) return;
    if (op.gate_kind == kOwnGate) check_linear(op.gate, inner, width);
    check_linear(op.up, op.gate_kind >= kPackedGate ? 2 * inner : inner, width);
    check_linear(op.down, width, inner);
    if (op.output_gate) check_linear(*op.output_gate, 1, width);
  }

  void check_experts(const Experts& op, i64 width) {
    const Mlp& first = op.first;
    require(first.gate_kind != kOwnGate, kBadGate);
    require(!first.output_gate && !first.takes_layer_input, kBadFlag);
    if (!require(within(op.count, 1, kMaxExperts) && within(op.top_k, 1, op.count), kBadSize)) return;
    check_mlp(first, width);
    for (const Linear* each : {&first.up, &first.down}) {
      require(each->format != kW8A8 && !each->adapter_count && !each->input_order, kBadFormat);
      require(fits(op.count, each->rows, each->cols), kBadSize);
    }
    check_linear(op.router, op.count, width);
    check_norm(op.router_norm);
    check_flag(op.renormalizes);
    require(within(op.scoring, kSoftmax, kSigmoid), kBadFlag);
    check_floats(op.choice_bias, false);
    check_floats(op.expert_scales, false);
  }

  void check_convolution(const Convolution& conv) {
    require(within(conv.taps, 1, kMaxTaps), kBadSize);
    check_floats(conv.weight, true);
    check_floats(conv.bias, false);
  }

  void check_delta_net(const DeltaNet& op, i64 width) {
    check_flag(op.grouped);
    check_convolution(op.conv);
    check_floats(op.a_log, true);
    check_floats(op.dt_bias, true);
    check_norm(op.norm);
    require(within(op.key_heads, 1, kMaxHeads) && within(op.value_heads, 1, kMaxHeads) &&
                op.value_heads % op.key_heads == 0,
            kBadSize);
    require(within(op.key_dim, 1, kMaxHeadDim) && within(op.value_dim, 1, kMaxHeadDim), kBadSize);
    if (!require(within(op.input_count, 1, 4) && op.state >= 0, kBadSize)) return;
    i64 rows_left = 2 * (op.key_heads * op.key_dim + op.value_heads * (op.value_dim + 1));
    for (i64 i = 0; !status_ && i < op.input_count; ++i) {
      check_linear(op.inputs[i], op.inputs[i].rows, width);
      if (!status_) rows_left -= op.inputs[i].rows;
    }
    require(!rows_left, kBadSize);
    check_linear(op.out, width, op.value_heads * op.value_dim);
  }

  void check_short_conv(const ShortConv& op, i64 width) {
    check_convolution(op.conv);
    require(op.state >= 0, kBadSize);
    check_linear(op.input, 3 * width, width);
    check_linear(op.out, width, width);
  }
};

}  // namespace
}  // namespace lb
