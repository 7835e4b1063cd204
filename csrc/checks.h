// What the exported functions require of their arguments. The kernels rely on all of it.
#pragma once

#include "api.h"

namespace lb {
namespace {

// The checks of one call. The first requirement that fails gives the status.
class Checks {
 public:
  Checks(i64 runnable_levels, i64 level, i64 threads) {
    require(within(level, 0, kLevelCount - 1) && (runnable_levels >> level & 1), kBadLevel);
    require(within(threads, 1, kMaxThreads), kBadThreads);
  }

  Status status() const { return status_; }

  void block_call(const Block* block, const Call* call) {
    if (!require(block && call, kNullPointer)) return;
    check_block(*block);
    if (!status_) check_call(*block, *call);
  }

  void linear_call(const Linear* linear, Array input, Array output, i64 tokens) {
    if (!require(linear, kNullPointer)) return;
    check_linear(*linear, linear->rows, linear->cols);
    require(within(tokens, 0, kMaxSize) && fits(tokens, linear->rows) && fits(tokens, linear->cols),
            kBadSize);
    check_floats(input, tokens);
    check_floats(output, tokens);
  }

  void quantize_call(const Linear* target, Array source) {
    if (!require(target, kNullPointer)) return;
    check_matrix(*target);
    require(target->format != kDense, kBadFormat);
    check_floats(source, true);
  }

  void gather_call(const Linear* table, const float* codebook, const i64* ids, i64 count, Array output) {
    if (!require(table, kNullPointer)) return;
    check_matrix(*table);
    require(table->format != kDense && table->format != kW8A8, kBadFormat);
    require(within(count, 0, kMaxSize) && fits(count, table->cols), kBadSize);
    const bool integer_codes = within(table->format, kSymInt4, kFp6);
    require((codebook || !integer_codes) && (ids || !count), kNullPointer);
    check_floats(output, count);
    for (i64 i = 0; !status_ && i < count; ++i) require(within(ids[i], 0, table->rows - 1), kBadIndex);
  }

  void read_call(const void* data, i64 bytes) {
    require(data, kNullPointer);
    require(within(bytes, 1, kMaxElements), kBadSize);
  }

 private:
  // Within these limits no offset and no size of scratch memory overflows 64 bits.
  static constexpr i64 kMaxThreads = 4096, kMaxSize = (i64(1) << 31) - 1, kMaxElements = i64(1) << 46;
  // Attention compares the positions of keys as float32, and a w8a8 row is summed in int32.
  static constexpr i64 kMaxKeys = i64(1) << 24, kMaxW8A8Cols = i64(1) << 17;

  static bool within(i64 value, i64 low, i64 high) { return low <= value && value <= high; }
  static bool is_size(i64 value) { return within(value, 1, kMaxSize); }
  static bool fits(i64 a, i64 b, i64 c = 1, i64 d = 1) {
    return double(a) * double(b) * double(c) * double(d) <= double(kMaxElements);
  }

  // Returns whether every requirement so far has held.
  bool require(bool holds, Status otherwise) {
    if (!holds && !status_) status_ = otherwise;
    return !status_;
  }

  void check_flag(i64 flag) { require(within(flag, 0, 1), kBadFlag); }

  void check_floats(Array array, bool required) {
    require(within(array.dtype, kF32, kBF16), kBadDType);
    require(array.data || !required, kNullPointer);
  }

  void check_matrix(const Linear& matrix) {
    require(within(matrix.format, kDense, kW8A8), kBadFormat);
    require(is_size(matrix.rows) && is_size(matrix.cols) && fits(matrix.rows, matrix.cols), kBadSize);
    check_floats(matrix.weight, true);
    check_floats(matrix.bias, false);
  }

  void check_linear(const Linear& linear, i64 rows, i64 cols) {
    check_matrix(linear);
    require(linear.rows == rows && linear.cols == cols, kBadSize);
    if (linear.format != kW8A8) return;
    require(cols <= kMaxW8A8Cols, kBadSize);
    require(linear.input_scale && linear.static_scale, kNullPointer);
  }

  void check_norm(const Norm& norm, bool required) {
    require(within(norm.kind, required ? kRmsNorm : kNoNorm, kLayerNorm), kBadNorm);
    check_floats(norm.weight, false);
    check_floats(norm.bias, false);
  }

  void check_branch(const Branch& branch) {
    check_norm(branch.pre_norm, true);
    check_norm(branch.post_norm, false);
    check_flag(branch.scale_is_gate);
    check_floats(branch.scale, branch.scale_is_gate);
  }

  void check_block(const Block& block) {
    check_flag(block.cross);
    check_flag(block.parallel);
    check_flag(block.qk_norm_spans_heads);
    check_branch(block.attention);
    check_branch(block.mlp);
    check_norm(block.q_norm, false);
    check_norm(block.k_norm, false);
    require(within(block.gate_kind, kNoGate, kPackedGate), kBadGate);
    require(within(block.activation, kSilu, kGeluTanh), kBadActivation);
    require(block.qkv_count == 3 || (block.qkv_count == 1 && !block.cross), kBadSize);
    require(is_size(block.heads) && is_size(block.kv_heads) && block.heads % block.kv_heads == 0, kBadSize);
    require(within(block.head_dim, 1, kMaxHeadDim) && is_size(block.down.cols) && block.window >= 0,
            kBadSize);
    if (!status_) check_projections(block);
  }

  void check_projections(const Block& block) {
    const i64 width = block.width, inner = block.down.cols;
    const i64 q_width = block.heads * block.head_dim, kv_width = block.kv_heads * block.head_dim;
    check_linear(block.qkv[0], block.qkv_count == 1 ? q_width + 2 * kv_width : q_width, width);
    for (i64 i = 1; i < block.qkv_count; ++i)
      check_linear(block.qkv[i], kv_width, block.cross ? block.qkv[1].cols : width);
    check_linear(block.out, width, q_width);
    if (block.gate_kind == kOwnGate) check_linear(block.gate, inner, width);
    check_linear(block.up, block.gate_kind == kPackedGate ? 2 * inner : inner, width);
    check_linear(block.down, width, inner);
  }

  void check_call(const Block& block, const Call& call) {
    check_floats(call.input, true);
    check_floats(call.output, true);
    require(is_size(call.batch) && is_size(call.tokens) && fits(call.batch, call.tokens, block.width),
            kBadSize);
    require(within(call.causal, 0, !block.cross), kBadFlag);
    require(within(call.rotary_dim, 0, block.head_dim) && call.rotary_dim % 2 == 0, kBadSize);
    check_floats(call.cos, call.rotary_dim);
    check_floats(call.sin, call.rotary_dim);
    check_stride(call.rotary_batch_stride, call.batch);
    require(within(call.mask.dtype, kF32, kBool), kBadDType);
    check_stride(call.mask_batch_stride, call.batch);
    check_stride(call.mask_head_stride, block.heads);
    check_stride(call.mask_token_stride, call.tokens);
    require(within(call.source_tokens, 0, block.cross ? kMaxKeys : 0), kBadSize);
    require(fits(call.batch, call.source_tokens, block.qkv[1].cols), kBadSize);
    check_floats(call.source, call.source_tokens);
    check_floats(call.mlp_row_scale, false);
    require(fits(call.batch, call.tokens, block.heads, block.head_dim), kBadSize);
    check_cache(block, call);
  }

  void check_stride(i64 stride, i64 count) { require(stride >= 0 && fits(stride, count), kBadSize); }

  void check_cache(const Block& block, const Call& call) {
    const Cache& cache = call.cache;
    require(within(cache.format, kCacheF32, kCacheInt4), kBadCacheFormat);
    if (!require(within(cache.past, 0, kMaxKeys) && within(cache.capacity, 0, kMaxSize), kBadSize)) return;
    const bool given = cache.keys || cache.values || cache.past || cache.capacity;
    require(!given || (cache.keys && cache.values), kNullPointer);
    const i64 keys = cache.past + (block.cross ? call.source_tokens : call.tokens);
    const i64 capacity = given ? cache.capacity : keys;
    require(within(keys, 1, kMaxKeys) && keys <= capacity, kBadSize);
    require(fits(call.batch, capacity, block.heads, block.head_dim), kBadSize);
    const i64 most_wide = cache.format >= kCacheInt8 ? kMaxWide : 0;
    require(within(cache.wide_count, 0, most_wide) && cache.wide_count % 2 == 0, kBadSize);
    require(cache.wide || !cache.wide_count, kNullPointer);
    for (i64 i = 0; !status_ && i < block.kv_heads * cache.wide_count; ++i)
      require(within(cache.wide[i], 0, block.head_dim - 1), kBadIndex);
  }

  Status status_ = kDone;
};

}  // namespace
}  // namespace lb
