// What a delta net and a short convolution share: the projections around them, and their memory.
//
// The tokens go a chunk at a time, and a piece is one sequence's share of a chunk. The memory is the same
// bits however a text is cut into steps and chunks.
#pragma once

#include "sublayer.h"

namespace lb {
namespace {

class Piece {
 public:
  const i64 row, tokens;  // Its first row in the chunk, and how many it has.

  // `offset` counts the sequence's tokens in earlier chunks, which have left their memory in `carried`.
  Piece(const Sequence& sequence, i64 state, i64 offset, i64 row, i64 tokens, float* carried, float* carry)
      : row(row),
        tokens(tokens),
        sequence_(sequence),
        state_(sequence.recurrent_states ? sequence.recurrent_states + state : nullptr),
        offset_(offset),
        unkept_(sequence.tokens - (state_ ? lesser(sequence.tokens, state_->keep) : 0)),
        carried_(carried),
        carry_(carry) {}

  // The memory before the piece, or null if that is all zeros.
  const float* before() const {
    if (offset_ == 0) return state_ ? snapshot(0) : nullptr;
    return offset_ > unkept_ ? snapshot(offset_ - unkept_) : carried_;
  }

  // Where the memory after a token goes, or null if nothing needs it.
  float* after(i64 token) const {
    const i64 done = offset_ + token + 1;
    if (done > unkept_) return snapshot(done - unkept_);
    return token + 1 == tokens && done < sequence_.tokens ? carry_ : nullptr;
  }

 private:
  float* snapshot(i64 ahead) const {
    return state_->snapshots + (sequence_.past - state_->origin + ahead) % state_->slots * state_->floats;
  }

  const Sequence& sequence_;
  const RecurrentState* state_;
  i64 offset_, unkept_;
  float *carried_, *carry_;
};

// Convolves `count` of all the `channels`, from `first` on, over a piece. The inputs are read(token, i) for
// the sixteen from channel first + i on, and the results go to write(token, i, values).
template <class Read, class Write>
void convolve(const Convolution& conv, i64 channels, i64 first, i64 count, const Piece& piece, Read read,
              Write write) {
  const i64 taps = conv.taps;
  const float* before = piece.before();
  for (i64 i = 0; i < count; i += kLanes) {
    float by_channel[kMaxTaps * kLanes] = {}, by_tap[kMaxTaps][kLanes];
    read_row(by_channel, advance(conv.weight, (first + i) * taps), lesser(kLanes, count - i) * taps);
    F window[kMaxTaps];
    for (i64 tap = 0; tap < taps; ++tap) {
      for (int lane = 0; lane < kLanes; ++lane) by_tap[tap][lane] = by_channel[lane * taps + tap];
      window[tap] = before ? load(floats(before + tap * channels + first), i, count) : zeros();
    }
    const F bias = conv.bias.data ? load(advance(conv.bias, first), i, count) : zeros();
    for (i64 token = 0; token < piece.tokens; ++token) {
      F sum = bias;
      for (i64 tap = 0; tap < taps; ++tap) {
        window[tap] = tap + 1 < taps ? window[tap + 1] : read(token, i);
        sum = fma(window[tap], load(by_tap[tap]), sum);
      }
      write(token, i, sum);
      if (float* after = piece.after(token))
        for (i64 tap = 0; tap < taps; ++tap)
          store(floats(after + tap * channels + first), i, count, window[tap]);
    }
  }
}

// A Mixer turns a piece's projections into the inputs of the last projection, in `tasks` that share nothing.
template <class Mixer>
class RecurrentSublayer {
 public:
  RecurrentSublayer(const typename Mixer::Op& op, SublayerFrame frame, Arena& arena, const Step& step,
                    SequenceStart* starts)
      : op_(op),
        frame_(frame),
        step_(step),
        starts_(starts),
        mixer_(op, arena, frame.chunk),
        inputs_(Mixer::inputs(op), Mixer::input_count(op)),
        out_(&op.out, 1) {
    for (i64 s = 0, token = 0; starts && s < step.sequence_count; token += step.sequences[s++].tokens)
      starts[s].token = token;
    for (int i = 0; i < inputs_.count(); ++i) stride_ += inputs_.linear(i).rows;
    frame_.allocate(arena);
    inputs_.allocate(arena, frame.chunk);
    out_.allocate(arena, frame.chunk);
    multiplier_ = Multiplier(arena, greater(op.out.rows, op.out.cols));
    projected_ = arena.take<float>(frame.chunk * stride_);
    mixed_ = arena.take<float>(frame.chunk * op.out.cols);
    for (float*& carry : carries_) carry = arena.take<float>(frame.chunks() > 1 ? snapshot_floats(op) : 0);
  }

  static Upcoming first_reads(const Team& team, const typename Mixer::Op& op, i64 tokens) {
    return lb::first_reads(team, Mixer::inputs(op), Mixer::input_count(op), tokens);
  }

  i64 units() const { return frame_.chunks(); }
  double multiplies() const {
    return double(frame_.tokens) * double(stride_ + op_.out.cols) * double(op_.out.rows);
  }

  void run(Team& team, i64 unit) const {
    const i64 first = unit * frame_.chunk, count = lesser(frame_.chunk, frame_.tokens - first);
    team.upcoming = lb::first_reads(team, &op_.out, 1, count);
    multiplier_.project_to(
        team, inputs_, count, [&](i64 t) { inputs_.put(t, input_of(first + t)); }, floats(projected_),
        stride_);
    const i64 first_sequence = sequence_of(first), tasks = mixer_.tasks();
    team.each((sequence_of(first + count - 1) - first_sequence + 1) * tasks, [&](i64 task) {
      const i64 s = first_sequence + task / tasks, start = starts_[s].token;
      const i64 from = greater(start, first), to = lesser(start + step_.sequences[s].tokens, first + count);
      const Piece piece(step_.sequences[s], op_.state, from - start, from - first, to - from,
                        carries_[unit % 2], carries_[1 - unit % 2]);
      mixer_.run(task % tasks, piece, projected_ + piece.row * stride_, stride_,
                 mixed_ + piece.row * op_.out.cols);
    });
    frame_.project_and_add(team, multiplier_, out_, first, count,
                           [&](i64 t) { out_.put(t, floats(mixed_ + t * op_.out.cols)); });
  }

 private:
  i64 sequence_of(i64 token) const {
    return find_sequence(starts_, step_.sequence_count, &SequenceStart::token, token);
  }

  Array input_of(i64 token) const {
    const i64 s = sequence_of(token);
    const Sequence& sequence = step_.sequences[s];
    const i64 place = sequence.past + token - starts_[s].token;
    const Array row = frame_.normed(token);
    if (place < sequence.visible_count && !sequence.visible[place])
      std::memset(row.data, 0, op_.out.rows * sizeof(float));
    return row;
  }

  const typename Mixer::Op& op_;
  SublayerFrame frame_;
  const Step& step_;
  const SequenceStart* starts_;
  Mixer mixer_;
  Readers inputs_, out_;
  Multiplier multiplier_;
  i64 stride_ = kLanes;  // A mixer may read a whole vector at the end of a row.
  float *projected_, *mixed_, *carries_[2];
};

}  // namespace
}  // namespace lb
