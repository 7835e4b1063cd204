// The C interface of the native core, mirrored by ipex_lowbit/backends/cpu/abi.py.
//
// Every field is eight bytes wide, so no compiler pads a struct. Each function checks its arguments first
// (checks.h), and writes nothing if it refuses them. It cannot see how much memory lies behind a pointer.
#pragma once

#include <cstdint>

#include "platform.h"

namespace lb {

using i64 = std::int64_t;
using u8 = std::uint8_t;

constexpr i64 kAbiVersion = 2;
constexpr i64 kMaxHeadDim = 512, kMaxWide = 32;

enum Level : i64 { kPortable, kAvx2, kAvxVnni, kAvx512Vnni, kLevelCount };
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
  kBadStep = -14,
  kBadIndex = -15,
  kNullPointer = -16,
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
};

enum CacheFormat : i64 { kCacheF32, kCacheF16, kCacheBF16, kCacheInt8, kCacheFp8, kCacheInt4 };
enum NormKind : i64 { kNoNorm, kRmsNorm, kLayerNorm };
enum Activation : i64 { kSilu, kGelu, kGeluTanh };
enum Gate : i64 { kNoGate, kOwnGate, kPackedGate };

// Contiguous numbers in the caller's own dtype; absent when `data` is null.
struct Array {
  void* data;
  DType dtype;
};

struct Linear {
  Format format;
  i64 rows, cols;
  Array weight;  // The dtype counts for kDense only.
  Array bias;
  const float* input_scale;   // kW8A8: multiplies each input channel before rounding.
  const float* static_scale;  // kW8A8: the activations' step, or 0 for one step per token.
};

struct Norm {
  NormKind kind;
  Array weight, bias;
  double eps, offset;
};

struct Branch {
  Norm pre_norm, post_norm;
  Array scale;
  i64 scale_is_gate;  // One number that passes through tanh, rather than one per channel.
};

struct Block {
  i64 width, heads, kv_heads, head_dim, window, cross, parallel;
  double scale, softcap;
  Branch attention, mlp;
  i64 qkv_count;
  Linear qkv[3], out;
  Norm q_norm, k_norm;
  i64 qk_norm_spans_heads;
  Gate gate_kind;
  Activation activation;
  Linear gate, up, down;
};

// Rows are [batch][kv_heads][capacity]; the pointers address the oldest token in view.
struct Cache {
  u8 *keys, *values;
  CacheFormat format;
  i64 capacity, past;
  const std::int32_t* wide;  // [kv_heads][wide_count]: key channels kept in fp16 beside the rounded row.
  i64 wide_count;
};

struct Call {
  Array input, output;
  i64 batch, tokens, causal;
  Array cos, sin;
  i64 rotary_dim, rotary_batch_stride;
  Array mask;
  i64 mask_batch_stride, mask_head_stride, mask_token_stride;
  Array source;  // Cross attention: the states that keys and values come from.
  i64 source_tokens;
  Array mlp_row_scale;
  Cache cache;  // Without `keys`, scratch memory holds this call's keys and values.
};

struct Kernels {
  i64 (*block)(const Block&, const Call&, i64 first_step, int threads);
  Status (*linear)(const Linear&, Array input, Array output, i64 tokens, int threads);
  Status (*quantize)(const Linear& target, Array source, const float* importance, int threads);
  void (*gather)(const Linear&, const float* codebook, const i64* ids, i64 count, Array output, int threads);
  double (*read_rate)(const void* data, i64 bytes, int threads);
  double (*multiply_rate)(int threads);
};

}  // namespace lb

extern "C" {
LB_EXPORT lb::i64 lb_abi_version();
// One bit per Level that both this build and this CPU have. The calls below take one of them, and
// return a Status.
LB_EXPORT lb::i64 lb_levels();
// A long call pauses now and then, so that Python can take a signal: a positive result is the step at which
// the same thread calls again, with the same arguments and no other block or linear call in between.
LB_EXPORT lb::i64 lb_block(lb::i64 level, lb::i64 threads, const lb::Block*, const lb::Call*, lb::i64 step);
LB_EXPORT lb::i64 lb_linear(lb::i64 level, lb::i64 threads, const lb::Linear*, void* input, void* output,
                            lb::DType dtype, lb::i64 tokens);
LB_EXPORT lb::i64 lb_quantize(lb::i64 level, lb::i64 threads, const lb::Linear* target, void* source,
                              lb::DType dtype, const float* importance);
LB_EXPORT lb::i64 lb_gather(lb::i64 level, lb::i64 threads, const lb::Linear*, const float* codebook,
                            const lb::i64* ids, lb::i64 count, void* output, lb::DType dtype);
// The machine's limits, in bytes and int8 multiply-adds per second, or a negative Status.
LB_EXPORT double lb_read_rate(lb::i64 level, lb::i64 threads, const void* data, lb::i64 bytes);
LB_EXPORT double lb_multiply_rate(lb::i64 level, lb::i64 threads);
}
