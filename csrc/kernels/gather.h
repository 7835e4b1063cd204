// Embedding lookup: single rows of a packed matrix, decoded exactly.
#pragma once

#include "codecs.h"
#include "rows.h"

namespace lb {
namespace {

template <class Codec>
void decode_lane(const u8* block, int lane, const float* codebook, float* out) {
  float lanes[kLanes];
  auto own = [&](F vector) LB_LAMBDA {
    store(lanes, vector);
    return lanes[lane];
  };
  if constexpr (!Codec::kInteger) {
    const F scale = Codec::scale(block);
    for (int k = 0; k < kBlockCols; ++k) out[k] = own(Codec::column(block, k) * scale);
  } else {
    const float scale = own(load_f16(block)), minimum = Codec::kHasMinimum ? own(Codec::minimum(block)) : 0;
    unroll<kGroups>([&](auto g) LB_LAMBDA {
      u8 codes[4 * kLanes];
      store_int(codes, Codec::template stored<decltype(g)::value>(block));
      for (int j = 0; j < 4; ++j) out[4 * g + j] = codebook[codes[4 * lane + j]] * scale + minimum;
    });
  }
}

// `codebook` holds the value of each integer code. There is no kW8A8 embedding.
LB_NOINLINE void look_up(const Linear& table, const float* codebook, i64 id, Array row) {
  if (table.format == kDense) {
    const Array values = advance(table.weight, id * table.cols);
    for (i64 col = 0; col < table.cols; col += kLanes)
      store(row, col, table.cols, load(values, col, table.cols));
  }
  with_codec(table.format, [&](auto codec) {
    using Codec = decltype(codec);
    const u8* block = panel_of<Codec>(table, id / kLanes);
    for (i64 col = 0; col < table.cols; col += kBlockCols, block += Codec::kBytes) {
      float values[kBlockCols];
      decode_lane<Codec>(block, int(id % kLanes), codebook, values);
      store(row, col, table.cols, load(values));
      store(row, col + kLanes, table.cols, load(values + kLanes));
    }
  });
}

inline void gather(const Linear& table, const float* codebook, const i64* ids, i64 count, Array output,
                   int threads) {
  Team::run(count < 16 ? 1 : threads, [&](Team& team) {
    team.each(count, [&](i64 t) { look_up(table, codebook, ids[t], advance(output, t * table.cols)); });
  });
}

}  // namespace
}  // namespace lb
