// The C interface of the native core. ipex_lowbit/backends/cpu/header.py declares the same structures, and
// compares them with `lb_layout` when it loads the library.
//
// Every field is eight bytes wide, so no compiler pads a struct. Each function checks its arguments first
// (checks.h), and writes nothing if it refuses them. It cannot see how much memory lies behind a pointer.
#pragma once

#include <cstdint>

#include "platform.h"

namespace lb {

using i64 = std::int64_t;
using u8 = std::uint8_t;

constexpr i64 kAbiVersion = 8;
constexpr i64 kMaxHeadDim = 512, kMaxOutliers = 32, kTwisterWords = 624;
constexpr i64 kMaxAdapters = 64, kMaxExperts = 4096, kMaxTaps = 16;
constexpr i64 kFeedbackRank = 32;

enum Level : i64 { kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kAmx, kLevelCount };
enum DType : i64 { kF32, kF16, kBF16, kBool };

enum Status : i64 {
  kDone = 0,
  kOutOfMemory = -1,
  kNotFinite = -2,
  kTooLarge = -3,
  kBadLevel = -4,
  kBadThreads = -5,
  kBadFormat = -6,
  kBadDType = -7,
  kBadCacheFormat = -8,
  kBadNorm = -9,
  kBadActivation = -10,
  kBadGate = -11,
  kBadFlag = -12,
  kBadSize = -13,
  kBadResume = -14,
  kBadIndex = -15,
  kNullPointer = -16,
  kBadOp = -17,
};

// Weight formats; docs/checkpoints.md gives their bytes. kDense is a plain row-major float matrix.
enum Format : i64 {
  kDense,
  kSymInt4,
  kAsymInt4,
  kSymInt5,
  kAsymInt5,
  kSymInt8,
  kNf4,
  kFp4,
  kFp6,
  kFp8E4M3,
  kFp8E5M2,
  kFp16,
  kBf16,
  kW8A8,
  kRot4,
  kRot3,
  kIq4Nl,
  kMxfp4,
  kQ6K,
  kQ3K,
  kQ2K,
};

static constexpr bool is_rotated(Format format) { return format == kRot4 || format == kRot3; }

enum CacheFormat : i64 { kCacheF32, kCacheF16, kCacheBF16, kCacheInt8, kCacheFp8, kCacheInt4 };
enum NormKind : i64 { kNoNorm, kRmsNorm, kLayerNorm };
enum Activation : i64 { kSilu, kGelu, kGeluTanh, kQuickGelu, kRelu, kReluSquared };
// The gate has a matrix of its own, or is the first half of the rows of `up`, or its even rows.
enum Gate : i64 { kNoGate, kOwnGate, kPackedGate, kInterleavedGate };
enum Op : i64 { kAttention, kMlp, kExperts, kDeltaNet, kShortConv };
// RoPE turns channel i together with channel i + rotary_dim / 2, or together with its neighbour.
enum Rope : i64 { kNoRope, kRopeHalves, kRopeNeighbours };
// A row of angles has one for each channel, or one for each pair, or one for each pair in its first half.
enum Angles : i64 { kPerChannel, kPerPair, kPerPairTwice };
enum Scoring : i64 { kSoftmax, kSigmoid };

// Contiguous numbers in the caller's own dtype; absent when `data` is null.
struct Array {
  void* data;
  DType dtype;
};

struct Adapter;

struct Linear {
  Format format;
  i64 rows, cols;
  Array weight;    // The dtype counts for kDense only.
  i64 transposed;  // A kDense weight is [cols][rows]. Not for an adapter or an embedding.
  Array bias;
  const float* input_scale;   // kW8A8 and the rotated formats: multiplies each input channel first.
  const float* static_scale;  // kW8A8: the activations' step, or 0 for one step per token.
  // If given, column j multiplies input input_order[j]. Not for kDense, or with an `input_scale`.
  const std::int32_t* input_order;
  const Adapter* adapters;
  i64 adapter_count;
};

// LoRA: b(a(x)) * scale is added to a linear's output. Both matrices are kDense, and `a` has no bias.
struct Adapter {
  Linear a, b;
  double scale;
};

struct Norm {
  NormKind kind;
  Array weight, bias;
  double eps, offset;
};

struct Attention {
  i64 heads, kv_heads, head_dim, causal, cross;
  i64 state;    // Which of a sequence's `states` holds its keys and values.
  i64 borrows;  // It has only Q. Another sublayer has written this step's keys and values to the state.
  i64 window;   // A token sees the keys that are less than this far from its own. 0 means all.
  i64 rotary;   // Which of a sequence's `rotaries` applies, if the sequence has any.
  Rope rope;
  Angles angles;
  double scale, softcap;
  i64 qkv_count;  // 1 is Q, K and V in a row. With 2, the values are the keys before their norm.
  Linear qkv[3], out;
  Norm q_norm, k_norm, v_norm;
  i64 qk_norm_spans_heads;
  // If not 0, the RMS norms of Q and K span this many channels, of which other ranks hold the rest.
  i64 q_norm_width, k_norm_width;
  i64 gated;    // Each head of Q is followed by as many numbers, whose sigmoids multiply the head's output.
  Array sinks;  // For each head, the score of one more key whose value is zero.
};

struct Mlp {
  Gate gate_kind;
  Activation activation;
  Linear gate, up, down;
  // With a limit, gate and up are clamped to it and give silu(gate * sharpness) / sharpness * (up + 1).
  double limit, sharpness;
  const Linear* output_gate;  // If given, the sigmoid of its one output multiplies the result.
  // Some of the step's `layer_inputs`, from this column on, take the place of a gate's other factor.
  i64 takes_layer_input, layer_input_column;
};

// Each token goes to the `top_k` experts with the highest scores, and gets their sum weighted by the scores.
struct Experts {
  i64 count, top_k;
  // The other experts' matrices and biases follow, and so do their input scales for `down`. All share that of
  // `up`. A packed matrix starts with a new panel.
  Mlp first;
  Linear router;
  Norm router_norm;  // If given, it takes the place of the sublayer's pre_norm for the router.
  double logit_scale;
  Scoring scoring;
  Array choice_bias;  // It is added to the scores for the choice alone.
  i64 renormalizes;   // The chosen scores are divided by their sum.
  double weight_scale;
  Array expert_scales;
};

// A causal convolution of each channel by itself, with [channels][taps] weights.
struct Convolution {
  i64 taps;
  Array weight, bias;
};

// out(norm(delta rule(silu(conv(q, k, v)), b, a)) * silu(z)). The inputs' rows are q, k, v, z, b and a in a
// row. If `grouped`, they are q, k, v and z for each key head in turn, and then b and a likewise.
struct DeltaNet {
  i64 key_heads, value_heads, key_dim, value_dim, grouped;
  i64 state;  // Which of a sequence's `recurrent_states` is its own.
  i64 input_count;
  Linear inputs[4], out;
  Convolution conv;
  Array a_log, dt_bias;
  Norm norm;
};

// out(c * conv(b * x)), where the rows of `input` are b, c and x in a row.
struct ShortConv {
  i64 state;
  Linear input, out;
  Convolution conv;
};

// x = sum_norm(x + post_norm(op(pre_norm(x))) * scale * multiplier) * sum_scale
struct Sublayer {
  Op op;
  const Attention* attention;
  const Mlp* mlp;
  const Experts* experts;
  const DeltaNet* delta_net;
  const ShortConv* short_conv;
  Norm pre_norm, post_norm, sum_norm;
  Array scale, sum_scale;
  double multiplier;
  i64 scale_is_gate;  // The scale is one number that passes through tanh, rather than one per channel.
  i64 shares_input;   // The op reads what the sublayer before it read.
  // Its output goes no further than post_norm. The next sublayer adds it to its own, before its `joint_norm`.
  i64 joins_next;
  Norm joint_norm;
  i64 ends_layer;  // The result is rounded to the step's dtype, as a layer's output is.
  i64 is_shard;    // The op's output is summed over ranks before post_norm.
};

// Sublayers in order. A whole language model also has an embedding before them and a head after them.
struct Stack {
  i64 width, sublayer_count;
  const Sublayer* sublayers;
  const Linear* embedding;
  const float* codebook;  // The value of each of the embedding's integer codes.
  double embedding_scale;
  i64 adds_positions;  // Each token's row of a sequence's first `cos` is added to its embedding.
  Norm final_norm;
  const Linear* head;
  double logit_divisor, logit_softcap;
};

// One sequence's keys and values for one attention sublayer. Token t of a head lies in row
// (t - origin) % capacity, and the heads lie `head_rows` rows apart. No token before `origin` is held.
struct KVState {
  u8 *keys, *values;
  CacheFormat format;
  i64 heads, head_dim, capacity, head_rows, origin;
  i64 window;                    // Only the last window - 1 tokens are in view. 0 means all.
  const std::int32_t* outliers;  // [heads][outlier_count]: key channels kept in fp16 beside the rounded row.
  i64 outlier_count;
};

// One sequence's memory for a delta net or a short convolution: a ring of snapshots. A step starts from
// snapshot (past - origin) % slots. The next ones get the memory after each of its last `keep` tokens.
struct RecurrentState {
  // A snapshot is the convolution's last inputs as [taps][channels], and then a delta net's matrices as
  // [value_heads][key_dim][value_dim], with `value_dim` rounded up to a multiple of 16.
  float* snapshots;
  i64 floats, slots, origin, keep;
};

static constexpr i64 conv_channels(const DeltaNet& op) {
  return 2 * op.key_heads * op.key_dim + op.value_heads * op.value_dim;
}
static constexpr i64 snapshot_floats(const DeltaNet& op) {
  return op.conv.taps * conv_channels(op) + op.value_heads * op.key_dim * ((op.value_dim + 15) / 16 * 16);
}
static constexpr i64 snapshot_floats(const ShortConv& op) { return op.conv.taps * op.out.cols; }

// RoPE's angles, as [rows][dim].
struct Rotary {
  Array cos, sin;
  i64 rows, dim;
};

// Bools or additive floats, with one entry for each key in view. A mask replaces `causal` and `window`.
struct Mask {
  Array entries;
  i64 head_stride, token_stride;
};

// One sequence's share of a step.
struct Sequence {
  i64 tokens, past;                // The new tokens, and those that came before them.
  i64 source_tokens, source_past;  // The same for the source of cross attention.
  const KVState* states;           // Without them no keys and values are remembered.
  i64 state_count;
  const RecurrentState* recurrent_states;  // Without them the sequence starts here.
  i64 recurrent_state_count;
  const Rotary* rotaries;
  i64 rotary_count, rotary_row;  // The first new token has the angles of `rotary_row`.
  Mask mask, cross_mask;
  // Whether each of the first `visible_count` tokens may be attended to. A recurrent op reads others as
  // zeros.
  const u8* visible;
  i64 visible_count;
};

// The threads of a step meet after each stage.
struct Stage {
  i64 tasks;
  double seconds;         // What all its tasks took.
  double serial_seconds;  // What one thread did after them.
};

// The first `room` of a step's `count` stages.
struct StageProfile {
  Stage* stages;
  i64 room, count;
};

// The new tokens of several sequences, end to end.
struct Step {
  const Sequence* sequences;
  i64 sequence_count;
  const i64* ids;  // For a stack with an embedding. Any other takes `input`.
  Array input;
  Array output;  // Its dtype is the step's. A stack with a head needs no `data` here.
  Array source;  // The states that cross attention takes its keys and values from.
  Array mlp_row_scale;
  Array layer_inputs;  // [tokens][layer_input_width]
  i64 layer_input_width;
  const i64* logit_tokens;  // The tokens whose logits are wanted, counted through the step.
  i64 logit_count;
  float* logits;
  i64* best;  // If given, it gets the place of each row's first largest logit, or -1 if the row has a NaN.
  // A stack with shards needs room for [tokens][width] floats, and at least two for each token. At each pause
  // the caller replaces the first `*partial_count` of them, which may be none, by their sums over all ranks.
  float* partials;
  i64* partial_count;
  // If given, the work is cut for the call's threads, but the caller's alone runs it, and never pauses. Not
  // with shards.
  StageProfile* profile;
};

// One token for each row of scores, as torch.multinomial would draw it from the same generator.
struct Draw {
  const float* scores;
  i64 rows, vocabulary;
  double temperature;
  i64 top_k;
  double top_p;
  // The generator: kTwisterWords words of 32 bits, and how many of them are used up. The call moves both on.
  i64* words;
  i64 words_used;
  i64* tokens;  // A row gets -1 if it allows no draw, or if top-p would part tokens that tie.
};

// A structure's size, a field's offset or a constant's value.
struct LayoutEntry {
  const char* name;
  i64 value, is_double;
};

struct Kernels {
  i64 (*step)(const Stack&, const Step&, i64 resume, int threads);
  Status (*linear)(const Linear&, Array input, Array output, i64 tokens, int threads);
  Status (*quantize)(const Linear& target, Array source, const float* importance, int threads);
  void (*gather)(const Linear&, const float* codebook, const i64* ids, i64 count, Array output, int threads);
  Status (*draw)(Draw&);
  double (*read_rate)(const void* data, i64 bytes, int threads);
  double (*multiply_rate)(int threads);
};

}  // namespace lb

extern "C" {
LB_EXPORT lb::i64 lb_abi_version();
// Everything above as this build has it. The last entry has no name.
LB_EXPORT const lb::LayoutEntry* lb_layout();
// One bit per Level that both this build and this CPU have. The calls below take one of them, and
// return a Status.
LB_EXPORT lb::i64 lb_levels();
// A step pauses for each sum over ranks, and a long one now and then, so that Python can take a signal. The
// same thread then passes the positive result as `resume`, with the same other arguments and no other step,
// linear or draw call in between.
LB_EXPORT lb::i64 lb_step(lb::i64 level, lb::i64 threads, const lb::Stack*, const lb::Step*, lb::i64 resume);
LB_EXPORT lb::i64 lb_linear(lb::i64 level, lb::i64 threads, const lb::Linear*, void* input, void* output,
                            lb::DType dtype, lb::i64 tokens);
// `importance` has a number for each column, or is null. For a rotated format it is a `Feedback` of
// kernels/feedback.h for each block.
LB_EXPORT lb::i64 lb_quantize(lb::i64 level, lb::i64 threads, const lb::Linear* target, void* source,
                              lb::DType dtype, const float* importance);
LB_EXPORT lb::i64 lb_gather(lb::i64 level, lb::i64 threads, const lb::Linear*, const float* codebook,
                            const lb::i64* ids, lb::i64 count, void* output, lb::DType dtype);
LB_EXPORT lb::i64 lb_draw(lb::i64 level, lb::i64 threads, lb::Draw*);
// The machine's limits, in bytes and int8 multiply-adds per second, or a negative Status.
LB_EXPORT double lb_read_rate(lb::i64 level, lb::i64 threads, const void* data, lb::i64 bytes);
LB_EXPORT double lb_multiply_rate(lb::i64 level, lb::i64 threads);
}
