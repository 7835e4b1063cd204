// Draws a token from each row of scores, after a temperature, top-k and top-p.
//
// torch.multinomial divides each probability by an exponential random number, and takes the largest quotient.
// Only the candidates' numbers are worked out here, but the generator moves on as if all had been.
#pragma once

#include <algorithm>

#include "../scratch.h"
#include "rows.h"

namespace lb {
namespace {

// The 32-bit Mersenne Twister, which can skip numbers at a fraction of the cost of making them.
class Twister {
 public:
  explicit Twister(const Draw& draw) : used_(draw.words_used) {
    for (i64 i = 0; i < kTwisterWords; ++i) words_[i] = Word(draw.words[i]);
  }

  void save(Draw& draw) const {
    for (i64 i = 0; i < kTwisterWords; ++i) draw.words[i] = words_[i];
    draw.words_used = used_;
  }

  void skip_uniforms(i64 count) { skip(2 * count); }

  // torch makes a double from the low 53 bits of two words.
  double uniform() {
    const std::uint64_t high = word(), low = word();
    return double((high & 0x1fffff) << 32 | low) * 0x1p-53;
  }

 private:
  using Word = std::uint32_t;

  void skip(i64 words) {
    for (used_ += words; used_ > kTwisterWords; used_ -= kTwisterWords) twist();
  }

  Word word() {
    skip(1);
    Word y = words_[used_ - 1];
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
  }

  // The new words first go after the old ones, so that the loop has no wrap and compilers vectorize it.
  void twist() {
    for (i64 i = 0; i < kTwisterWords; ++i) {
      const Word joined = (words_[i] & 0x80000000) | (words_[i + 1] & 0x7fffffff);
      words_[i + kTwisterWords] = words_[i + 397] ^ joined >> 1 ^ ((0 - (joined & 1)) & 0x9908b0df);
    }
    std::memcpy(words_, words_ + kTwisterWords, kTwisterWords * sizeof(Word));
  }

  alignas(64) Word words_[2 * kTwisterWords];
  i64 used_;
};

struct Candidate {
  float score, weight;
  i64 token;
};

// The tokens of one row that can be drawn.
class Candidates {
 public:
  explicit Candidates(Candidate* room) : begin_(room), end_(room) {}

  // Keeps the k best tokens that are not banned, and those that tie with the kth. It is false if there are
  // none, or if a score is NaN or infinitely large.
  bool take_top_k(const float* row, i64 vocabulary, i64 k, float temperature) {
    float bound = std::numeric_limits<float>::lowest();
    i64 limit = 2 * k;
    F poison = zeros();
    for (i64 first = 0; first < vocabulary; first += kLanes) {
      const i64 end = lesser(first + kLanes, vocabulary);
      const F scores = load(floats(row), first, vocabulary);
      poison = poison + abs(scores);
      if (max_of(scores) / temperature < bound) continue;
      for (i64 token = first; token < end; ++token)
        if (const float score = row[token] / temperature; score >= bound) *end_++ = {score, 0, token};
      if (end_ - begin_ < limit) continue;
      bound = keep_best(k);
      limit = 2 * (end_ - begin_);
    }
    if (end_ - begin_ > k) keep_best(k);
    std::sort(begin_, end_, is_better);
    return end_ > begin_ && begin_->score < kInfinity && !std::isnan(sum_of(poison));
  }

  // Drops the least likely tokens, which together have at most 1 - top_p. It is false if the cut falls among
  // tokens that tie.
  bool take_top_p(double top_p) {
    double total = 0, dropped = 0;
    for (Candidate* each = begin_; each < end_; ++each)
      total += each->weight = std::exp(each->score - begin_->score);
    const Candidate* const all = end_;
    for (; top_p < 1 && end_ - begin_ > 1; --end_)
      if (float((dropped += end_[-1].weight) / total) > float(1 - top_p)) break;
    return end_ == all || end_[-1].score != end_->score;
  }

  i64 draw(Twister& twister, i64 vocabulary) {
    std::sort(begin_, end_, [](const Candidate& a, const Candidate& b) { return a.token < b.token; });
    i64 next = 0, chosen = begin_->token;
    float largest = 0;
    for (const Candidate* each = begin_; each < end_; next = each++->token + 1) {
      twister.skip_uniforms(each->token - next);
      const float quotient = each->weight / float(-std::log1p(-twister.uniform()));
      if (quotient > largest) largest = quotient, chosen = each->token;
    }
    twister.skip_uniforms(vocabulary - next);
    return chosen;
  }

 private:
  static bool is_better(const Candidate& a, const Candidate& b) { return a.score > b.score; }

  // Returns the kth best score.
  float keep_best(i64 k) {
    std::nth_element(begin_, begin_ + k - 1, end_, is_better);
    const float kth = begin_[k - 1].score;
    end_ = std::partition(begin_ + k, end_, [&](const Candidate& each) { return each.score == kth; });
    return kth;
  }

  Candidate *begin_, *end_;
};

inline Status draw_tokens(Draw& draw) {
  const i64 vocabulary = draw.vocabulary, scratch = Scratch::reserve(vocabulary * i64(sizeof(Candidate)));
  if (!scratch) return kOutOfMemory;
  Twister twister(draw);
  for (i64 row = 0; row < draw.rows; ++row) {
    Candidates candidates(reinterpret_cast<Candidate*>(scratch));
    const bool is_clear = candidates.take_top_k(draw.scores + row * vocabulary, vocabulary, draw.top_k,
                                                float(draw.temperature)) &&
                          candidates.take_top_p(draw.top_p);
    draw.tokens[row] = is_clear ? candidates.draw(twister, vocabulary) : -1;
  }
  twister.save(draw);
  Scratch::trim();
  return kDone;
}

}  // namespace
}  // namespace lb
