// A gated short convolution. A task is a run of channels.
#pragma once

#include "recurrent.h"

namespace lb {
namespace {

class ShortConvMixer {
 public:
  using Op = ShortConv;
  static const Linear* inputs(const Op& op) { return &op.input; }
  static i64 input_count(const Op&) { return 1; }

  ShortConvMixer(const Op& op, Arena&, i64) : op_(op), width_(op.out.cols) {}

  i64 tasks() const { return ceil_div(width_, kChannels); }

  void run(i64 task, const Piece& piece, const float* projected, i64 stride, float* mixed) const {
    const i64 first = task * kChannels, count = lesser(kChannels, width_ - first);
    auto part = [&](i64 token, int which, i64 i) LB_LAMBDA {
      return load(floats(projected + token * stride + which * width_ + first), i, count);
    };
    convolve(
        op_.conv, width_, first, count, piece,
        [&](i64 token, i64 i) LB_LAMBDA { return part(token, 0, i) * part(token, 2, i); },
        [&](i64 token, i64 i, F values) LB_LAMBDA {
          store(floats(mixed + token * width_ + first), i, count, values * part(token, 1, i));
        });
  }

 private:
  static constexpr i64 kChannels = 4 * kLanes;

  const Op& op_;
  i64 width_;
};

}  // namespace
}  // namespace lb
