// Measures the machine's peak read and multiply rates, for the benchmarks to compare with.
#pragma once

#include "../simd/simd.h"
#include "../team.h"

namespace lb {
namespace {

// Keeps a loop whose result nobody needs from being optimised away.
inline void consume(I value) {
  static std::atomic<float> sink;
  sink.store(sum_of(to_float(value)), std::memory_order_relaxed);
}

inline double read_rate(const void* data, i64 bytes, int threads) {
  constexpr int kParts = 4;
  const i64 share = bytes / threads / kParts / 64 * 64;
  const double start = seconds_now();
  Team::run(threads, [&](Team& team) {
    team.each(threads, [&](i64 part) {
      const u8* own = static_cast<const u8*>(data) + part * kParts * share;
      I sum = splat_int(0);
      for (i64 at = 0; at < share; at += 64) {
        unroll<kParts>([&](auto stream) LB_LAMBDA {
          prefetch(own, stream * share + at + 1024);
          sum = sum + load_int(own + stream * share + at);
        });
      }
      consume(sum);
    });
  });
  return double(share * kParts * threads) / (seconds_now() - start);
}

// Returns the rate of the 4-bit matmul's multiply-adds alone, with no loads, scales or conversions.
// At the AMX level too, it is that of the vector unit.
inline double multiply_rate(int threads) {
  constexpr int kChains = kManyRegisters ? 12 : 4;
  constexpr i64 kRounds = 1 << 20;
  const double start = seconds_now();
  Team::run(threads, [&](Team& team) {
    team.each(threads, [&](i64 part) {
      Dot<15> dots[kChains];
      I x[kChains], codes = truncate(lane_indices() + float(part));  // Equal halves would be multiplied once.
      unroll<kChains>([&](auto c) LB_LAMBDA {
        dots[c].start(c);
        x[c] = splat_int(threads + c);
      });
      for (i64 round = 0; round < kRounds; ++round) {
        unroll<8>([&](auto g) LB_LAMBDA {
          codes = codes + x[0];
          unroll<kChains>([&](auto c) LB_LAMBDA { dots[c].template add<decltype(g)::value>(codes, x[c]); });
        });
      }
      unroll<kChains>([&](auto c) LB_LAMBDA { consume(dots[c].total()); });
    });
  });
  return double(threads) * kRounds * 8 * kChains * 64 / (seconds_now() - start);
}

}  // namespace
}  // namespace lb
