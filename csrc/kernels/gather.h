// Embedding lookup: single rows of a packed matrix, decoded exactly.
#pragma once

#include <type_traits>

#include "codecs.h"
#include "rows.h"

namespace lb {
namespace {

template <class Codec>
void decode_lane(const u8* panel, i64 index, const u8* block, int lane, const float* codebook, float* out) {
  float lanes[kLanes];
  auto own = [&](F vector) LB_LAMBDA {
    store(lanes, vector);
    return lanes[lane];
  };
  if constexpr (!Codec::kInteger) {
    const F scale = Codec::scale(block);
    for (int k = 0; k < kBlockCols; ++k) out[k] = own(Codec::column(block, k) * scale);
  } else {
    float scales[Codec::kParts], minimums[Codec::kParts] = {};
    for (int part = 0; part < Codec::kParts; ++part) {
      if constexpr (Codec::kHasFactors) {
        scales[part] = own(scale_of<Codec>(panel, index, block, part));
      } else if constexpr (std::is_same_v<Codec, Mxfp4>) {
        scales[part] = own(max(Codec::power(block), splat(0x1p-127f)));
      } else {
        scales[part] = own(load_f16(block));
      }
      if constexpr (Codec::kHasMinimum) minimums[part] = own(minimum_of<Codec>(panel, index, block, part));
    }
    unroll<kGroups>([&](auto g) LB_LAMBDA {
      constexpr int kGroup = decltype(g)::value, kPart = kGroup * Codec::kParts / kGroups;
      u8 codes[4 * kLanes];
      store_int(codes, Codec::template stored<kGroup>(block));
      for (int j = 0; j < 4; ++j) {
        const int code = codes[4 * lane + j];
        const float value = Codec::kSuperBytes ? float(code - Codec::kZero) : codebook[code];
        out[4 * kGroup + j] = value * scales[kPart] + minimums[kPart];
      }
    });
  }
}

// `codebook` holds the value of each integer code, except in the K-quants. A format that scales its inputs
// has no embeddings.
LB_NOINLINE void look_up(const Linear& table, const float* codebook, i64 id, Array row) {
  if (table.format == kDense) {
    const Array values = advance(table.weight, id * table.cols);
    for (i64 col = 0; col < table.cols; col += kLanes)
      store(row, col, table.cols, load(values, col, table.cols));
  }
  with_codec(table.format, [&](auto codec) {
    using Codec = decltype(codec);
    const u8* panel = panel_of<Codec>(table, id / kLanes);
    const u8* block = panel + header_bytes<Codec>(blocks_in(table.cols));
    for (i64 col = 0; col < table.cols; col += kBlockCols, block += Codec::kBytes) {
      float values[kBlockCols];
      decode_lane<Codec>(panel, col / kBlockCols, block, int(id % kLanes), codebook, values);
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
