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

  void linear_call(const Linear* linear, Array input, Array output, i64 tokens) {
    if (!require(linear, kNullPointer)) return;
    check_linear(*linear, linear->rows, linear->cols);
    require(within(tokens, 0, kMaxSize) && fits(tokens, linear->rows) && fits(tokens, linear->cols),
            kBadSize);
    check_floats(input, tokens);
    check_floats(output, tokens);
  }

  void quantize_call(const Linear* target, Array source, const float* importance) {
    if (!require(target, kNullPointer)) return;
    check_matrix(*target);
    require(within(target->format, kSymInt4, kIq4Nl), kBadFormat);
    require(importance || !is_rotated(target->format), kNullPointer);
    check_floats(source, true);
  }

  void gather_call(const Linear* table, const float* codebook, const i64* ids, i64 count, Array output) {
    if (!require(table, kNullPointer)) return;
    require(table->format != kDense, kBadFormat);
    check_lookup(*table, codebook, ids, count);
    check_floats(output, count);
  }

  void draw_call(const Draw* draw) {
    if (!require(draw, kNullPointer)) return;
    require(is_size(draw->rows) && is_size(draw->vocabulary) && fits(draw->rows, draw->vocabulary), kBadSize);
    require(within(draw->top_k, 1, draw->vocabulary) && within(draw->words_used, 0, kTwisterWords), kBadSize);
    require(draw->temperature > 0, kBadSize);
    require(draw->scores && draw->words && draw->tokens, kNullPointer);
  }

  void read_call(const void* data, i64 bytes) {
    require(data, kNullPointer);
    require(within(bytes, 1, kMaxElements), kBadSize);
  }

 protected:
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
    require(within(matrix.format, kDense, kQ2K), kBadFormat);
    require(is_size(matrix.rows) && is_size(matrix.cols) && fits(matrix.rows, matrix.cols), kBadSize);
    require(within(matrix.transposed, 0, matrix.format == kDense), kBadFlag);
    check_floats(matrix.weight, true);
    check_floats(matrix.bias, false);
  }

  void check_linear(const Linear& linear, i64 rows, i64 cols) {
    check_matrix(linear);
    require(linear.rows == rows && linear.cols == cols, kBadSize);
    require(within(linear.adapter_count, 0, kMaxAdapters), kBadSize);
    require(linear.adapters || !linear.adapter_count, kNullPointer);
    for (i64 i = 0; !status_ && i < linear.adapter_count; ++i) check_adapter(linear.adapters[i], rows, cols);
    const bool is_scaled = linear.format == kW8A8 || is_rotated(linear.format);
    require(linear.format != kW8A8 || cols <= kMaxW8A8Cols, kBadSize);
    require(linear.format != kW8A8 || linear.static_scale, kNullPointer);
    require(!is_scaled || linear.input_scale, kNullPointer);
    // The order's entries are not read here, at every step. The kernel keeps each within the row.
    require(!linear.input_order || (!is_scaled && linear.format != kDense), kBadFormat);
  }

  void check_adapter(const Adapter& adapter, i64 rows, i64 cols) {
    const Linear &a = adapter.a, &b = adapter.b;
    check_matrix(a);
    check_matrix(b);
    require(a.format == kDense && b.format == kDense && !a.bias.data, kBadFormat);
    require(!a.transposed && !b.transposed, kBadFlag);
    require(a.cols == cols && a.rows == b.cols && b.rows == rows, kBadSize);
  }

  void check_lookup(const Linear& table, const float* codebook, const i64* ids, i64 count) {
    check_matrix(table);
    require(table.format != kW8A8 && !is_rotated(table.format) && !table.input_order, kBadFormat);
    require(!table.transposed, kBadFlag);
    require(within(count, 0, kMaxSize) && fits(count, table.cols), kBadSize);
    const bool integer_codes = within(table.format, kSymInt4, kFp6) || within(table.format, kIq4Nl, kMxfp4);
    require(codebook || !integer_codes, kNullPointer);
    check_indices(ids, count, table.rows);
  }

  template <class Index>
  void check_indices(const Index* indices, i64 count, i64 end) {
    require(indices || !count, kNullPointer);
    for (i64 i = 0; !status_ && i < count; ++i) require(within(indices[i], 0, end - 1), kBadIndex);
  }

  Status status_ = kDone;
};

}  // namespace
}  // namespace lb
