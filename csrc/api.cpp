// Routes each call to the kernels of one instruction set. This file itself uses none of them.
#include "api.h"

namespace lb {

extern const Kernels portable, avx2, avx_vnni, avx512_vnni;

namespace {

// The build defines LB_HAS_<level> for each level that its compiler accepted.
const Kernels* const kBuilt[kLevelCount] = {
    &portable,
#if defined(LB_HAS_avx2)
    &avx2,
#else
    nullptr,
#endif
#if defined(LB_HAS_avx_vnni)
    &avx_vnni,
#else
    nullptr,
#endif
#if defined(LB_HAS_avx512_vnni)
    &avx512_vnni,
#else
    nullptr,
#endif
};

}  // namespace
}  // namespace lb

using namespace lb;

i64 lb_abi_version() { return kAbiVersion; }

i64 lb_levels() {
  CpuFeatures cpu = cpu_features();
#if defined(LB_EMULATE)
  cpu.avx_vnni = cpu.avx512_vnni = cpu.avx2;
#endif
  const bool runs[kLevelCount] = {true, cpu.avx2, cpu.avx_vnni, cpu.avx512_vnni};
  i64 levels = 0;
  for (i64 level = 0; level < kLevelCount; ++level) levels |= i64(runs[level] && kBuilt[level]) << level;
  return levels;
}

i64 lb_block(i64 level, i64 threads, const Block* block, const Call* call, i64 step) {
  return kBuilt[level]->block(*block, *call, step, int(threads));
}

i64 lb_linear(i64 level, i64 threads, const Linear* linear, void* input, void* output, DType dtype,
              i64 tokens) {
  return kBuilt[level]->linear(*linear, {input, dtype}, {output, dtype}, tokens, int(threads));
}

i64 lb_quantize(i64 level, i64 threads, const Linear* target, void* source, DType dtype,
                const float* importance) {
  return kBuilt[level]->quantize(*target, {source, dtype}, importance, int(threads));
}

i64 lb_gather(i64 level, i64 threads, const Linear* table, const float* codebook, const i64* ids, i64 count,
              void* output, DType dtype) {
  kBuilt[level]->gather(*table, codebook, ids, count, {output, dtype}, int(threads));
  return kDone;
}

double lb_read_rate(i64 level, i64 threads, const void* data, i64 bytes) {
  return kBuilt[level]->read_rate(data, bytes, int(threads));
}

double lb_multiply_rate(i64 level, i64 threads) { return kBuilt[level]->multiply_rate(int(threads)); }
