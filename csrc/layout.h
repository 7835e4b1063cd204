// What the compiler made of api.h, for the Python side to compare its own declarations with.
#pragma once

#include <cstddef>
#include <type_traits>

#include "api.h"

namespace lb {
namespace {

// clang-format off
#define LB_SIZE(type) {#type, sizeof(type), false}
#define LB_FIELD(type, field) {#type "." #field, offsetof(type, field), std::is_same_v<decltype(type::field), double>}
#define LB_CONSTANT(name) {#name, name, false}

constexpr LayoutEntry kLayout[] = {
    LB_SIZE(Array), LB_FIELD(Array, data), LB_FIELD(Array, dtype),
    LB_SIZE(Linear), LB_FIELD(Linear, format), LB_FIELD(Linear, rows), LB_FIELD(Linear, cols),
        LB_FIELD(Linear, weight), LB_FIELD(Linear, transposed), LB_FIELD(Linear, bias), LB_FIELD(Linear, input_scale),
        LB_FIELD(Linear, static_scale), LB_FIELD(Linear, input_order), LB_FIELD(Linear, adapters),
        LB_FIELD(Linear, adapter_count),
    LB_SIZE(Adapter), LB_FIELD(Adapter, a), LB_FIELD(Adapter, b), LB_FIELD(Adapter, scale),
    LB_SIZE(Norm), LB_FIELD(Norm, kind), LB_FIELD(Norm, weight), LB_FIELD(Norm, bias), LB_FIELD(Norm, eps),
        LB_FIELD(Norm, offset),
    LB_SIZE(Attention), LB_FIELD(Attention, heads), LB_FIELD(Attention, kv_heads),
        LB_FIELD(Attention, head_dim), LB_FIELD(Attention, causal), LB_FIELD(Attention, cross),
        LB_FIELD(Attention, state), LB_FIELD(Attention, borrows), LB_FIELD(Attention, window),
        LB_FIELD(Attention, rotary), LB_FIELD(Attention, rope), LB_FIELD(Attention, angles),
        LB_FIELD(Attention, scale), LB_FIELD(Attention, softcap), LB_FIELD(Attention, qkv_count),
        LB_FIELD(Attention, qkv), LB_FIELD(Attention, out), LB_FIELD(Attention, q_norm),
        LB_FIELD(Attention, k_norm), LB_FIELD(Attention, v_norm), LB_FIELD(Attention, qk_norm_spans_heads),
        LB_FIELD(Attention, gated), LB_FIELD(Attention, sinks),
    LB_SIZE(Mlp), LB_FIELD(Mlp, gate_kind), LB_FIELD(Mlp, activation), LB_FIELD(Mlp, gate), LB_FIELD(Mlp, up),
        LB_FIELD(Mlp, down), LB_FIELD(Mlp, limit), LB_FIELD(Mlp, sharpness), LB_FIELD(Mlp, output_gate),
        LB_FIELD(Mlp, takes_layer_input), LB_FIELD(Mlp, layer_input_column),
    LB_SIZE(Experts), LB_FIELD(Experts, count), LB_FIELD(Experts, top_k), LB_FIELD(Experts, first),
        LB_FIELD(Experts, router), LB_FIELD(Experts, router_norm), LB_FIELD(Experts, logit_scale),
        LB_FIELD(Experts, scoring), LB_FIELD(Experts, choice_bias), LB_FIELD(Experts, renormalizes),
        LB_FIELD(Experts, weight_scale), LB_FIELD(Experts, expert_scales),
    LB_SIZE(Convolution), LB_FIELD(Convolution, taps), LB_FIELD(Convolution, weight),
        LB_FIELD(Convolution, bias),
    LB_SIZE(DeltaNet), LB_FIELD(DeltaNet, key_heads), LB_FIELD(DeltaNet, value_heads),
        LB_FIELD(DeltaNet, key_dim), LB_FIELD(DeltaNet, value_dim), LB_FIELD(DeltaNet, grouped),
        LB_FIELD(DeltaNet, state), LB_FIELD(DeltaNet, input_count), LB_FIELD(DeltaNet, inputs),
        LB_FIELD(DeltaNet, out), LB_FIELD(DeltaNet, conv), LB_FIELD(DeltaNet, a_log),
        LB_FIELD(DeltaNet, dt_bias), LB_FIELD(DeltaNet, norm),
    LB_SIZE(ShortConv), LB_FIELD(ShortConv, state), LB_FIELD(ShortConv, input), LB_FIELD(ShortConv, out),
        LB_FIELD(ShortConv, conv),
    LB_SIZE(Sublayer), LB_FIELD(Sublayer, op), LB_FIELD(Sublayer, attention), LB_FIELD(Sublayer, mlp),
        LB_FIELD(Sublayer, experts), LB_FIELD(Sublayer, delta_net), LB_FIELD(Sublayer, short_conv),
        LB_FIELD(Sublayer, pre_norm), LB_FIELD(Sublayer, post_norm), LB_FIELD(Sublayer, sum_norm),
        LB_FIELD(Sublayer, scale), LB_FIELD(Sublayer, sum_scale), LB_FIELD(Sublayer, multiplier),
        LB_FIELD(Sublayer, scale_is_gate), LB_FIELD(Sublayer, shares_input), LB_FIELD(Sublayer, joins_next),
        LB_FIELD(Sublayer, joint_norm), LB_FIELD(Sublayer, ends_layer),
    LB_SIZE(Stack), LB_FIELD(Stack, width), LB_FIELD(Stack, sublayer_count), LB_FIELD(Stack, sublayers),
        LB_FIELD(Stack, embedding), LB_FIELD(Stack, codebook), LB_FIELD(Stack, embedding_scale),
        LB_FIELD(Stack, adds_positions), LB_FIELD(Stack, final_norm), LB_FIELD(Stack, head),
        LB_FIELD(Stack, logit_divisor), LB_FIELD(Stack, logit_softcap),
    LB_SIZE(KVState), LB_FIELD(KVState, keys), LB_FIELD(KVState, values), LB_FIELD(KVState, format),
        LB_FIELD(KVState, heads), LB_FIELD(KVState, head_dim), LB_FIELD(KVState, capacity),
        LB_FIELD(KVState, head_rows), LB_FIELD(KVState, origin), LB_FIELD(KVState, window),
        LB_FIELD(KVState, outliers), LB_FIELD(KVState, outlier_count),
    LB_SIZE(RecurrentState), LB_FIELD(RecurrentState, snapshots), LB_FIELD(RecurrentState, floats),
        LB_FIELD(RecurrentState, slots), LB_FIELD(RecurrentState, origin), LB_FIELD(RecurrentState, keep),
    LB_SIZE(Rotary), LB_FIELD(Rotary, cos), LB_FIELD(Rotary, sin), LB_FIELD(Rotary, rows),
        LB_FIELD(Rotary, dim),
    LB_SIZE(Mask), LB_FIELD(Mask, entries), LB_FIELD(Mask, head_stride), LB_FIELD(Mask, token_stride),
    LB_SIZE(Sequence), LB_FIELD(Sequence, tokens), LB_FIELD(Sequence, past),
        LB_FIELD(Sequence, source_tokens), LB_FIELD(Sequence, source_past), LB_FIELD(Sequence, states),
        LB_FIELD(Sequence, state_count), LB_FIELD(Sequence, recurrent_states),
        LB_FIELD(Sequence, recurrent_state_count), LB_FIELD(Sequence, rotaries),
        LB_FIELD(Sequence, rotary_count), LB_FIELD(Sequence, rotary_row), LB_FIELD(Sequence, mask),
        LB_FIELD(Sequence, cross_mask), LB_FIELD(Sequence, visible), LB_FIELD(Sequence, visible_count),
    LB_SIZE(Step), LB_FIELD(Step, sequences), LB_FIELD(Step, sequence_count), LB_FIELD(Step, ids),
        LB_FIELD(Step, input), LB_FIELD(Step, output), LB_FIELD(Step, source), LB_FIELD(Step, mlp_row_scale),
        LB_FIELD(Step, layer_inputs), LB_FIELD(Step, layer_input_width), LB_FIELD(Step, logit_tokens),
        LB_FIELD(Step, logit_count), LB_FIELD(Step, logits), LB_FIELD(Step, best),
    LB_SIZE(Draw), LB_FIELD(Draw, scores), LB_FIELD(Draw, rows), LB_FIELD(Draw, vocabulary),
        LB_FIELD(Draw, temperature), LB_FIELD(Draw, top_k), LB_FIELD(Draw, top_p), LB_FIELD(Draw, words),
        LB_FIELD(Draw, words_used), LB_FIELD(Draw, tokens),
    LB_CONSTANT(kPortable), LB_CONSTANT(kAvx2), LB_CONSTANT(kAvxVnni), LB_CONSTANT(kAvx512Vnni),
        LB_CONSTANT(kLevelCount),
    LB_CONSTANT(kF32), LB_CONSTANT(kF16), LB_CONSTANT(kBF16), LB_CONSTANT(kBool),
    LB_CONSTANT(kDone), LB_CONSTANT(kOutOfMemory), LB_CONSTANT(kNotFinite), LB_CONSTANT(kTooLarge),
        LB_CONSTANT(kBadLevel), LB_CONSTANT(kBadThreads), LB_CONSTANT(kBadFormat), LB_CONSTANT(kBadDType),
        LB_CONSTANT(kBadCacheFormat), LB_CONSTANT(kBadNorm), LB_CONSTANT(kBadActivation),
        LB_CONSTANT(kBadGate), LB_CONSTANT(kBadFlag), LB_CONSTANT(kBadSize), LB_CONSTANT(kBadResume),
        LB_CONSTANT(kBadIndex), LB_CONSTANT(kNullPointer), LB_CONSTANT(kBadOp),
    LB_CONSTANT(kDense), LB_CONSTANT(kSymInt4), LB_CONSTANT(kAsymInt4), LB_CONSTANT(kSymInt5),
        LB_CONSTANT(kAsymInt5), LB_CONSTANT(kSymInt8), LB_CONSTANT(kNf4), LB_CONSTANT(kFp4),
        LB_CONSTANT(kFp6), LB_CONSTANT(kFp8E4M3), LB_CONSTANT(kFp8E5M2), LB_CONSTANT(kFp16),
        LB_CONSTANT(kBf16), LB_CONSTANT(kW8A8), LB_CONSTANT(kRot4), LB_CONSTANT(kRot3), LB_CONSTANT(kIq4Nl),
        LB_CONSTANT(kMxfp4), LB_CONSTANT(kQ6K), LB_CONSTANT(kQ3K), LB_CONSTANT(kQ2K),
    LB_CONSTANT(kCacheF32), LB_CONSTANT(kCacheF16), LB_CONSTANT(kCacheBF16), LB_CONSTANT(kCacheInt8),
        LB_CONSTANT(kCacheFp8), LB_CONSTANT(kCacheInt4),
    LB_CONSTANT(kNoNorm), LB_CONSTANT(kRmsNorm), LB_CONSTANT(kLayerNorm),
    LB_CONSTANT(kSilu), LB_CONSTANT(kGelu), LB_CONSTANT(kGeluTanh), LB_CONSTANT(kQuickGelu),
        LB_CONSTANT(kRelu), LB_CONSTANT(kReluSquared),
    LB_CONSTANT(kNoGate), LB_CONSTANT(kOwnGate), LB_CONSTANT(kPackedGate), LB_CONSTANT(kInterleavedGate),
    LB_CONSTANT(kAttention), LB_CONSTANT(kMlp), LB_CONSTANT(kExperts), LB_CONSTANT(kDeltaNet),
        LB_CONSTANT(kShortConv),
    LB_CONSTANT(kNoRope), LB_CONSTANT(kRopeHalves), LB_CONSTANT(kRopeNeighbours),
    LB_CONSTANT(kPerChannel), LB_CONSTANT(kPerPair), LB_CONSTANT(kPerPairTwice),
    LB_CONSTANT(kSoftmax), LB_CONSTANT(kSigmoid),
    LB_CONSTANT(kMaxHeadDim), LB_CONSTANT(kMaxOutliers), LB_CONSTANT(kTwisterWords),
        LB_CONSTANT(kMaxAdapters), LB_CONSTANT(kMaxExperts), LB_CONSTANT(kMaxTaps), LB_CONSTANT(kFeedbackRank),
    {nullptr, 0, false},
};
// clang-format on

}  // namespace
}  // namespace lb
