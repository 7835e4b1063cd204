// Checks each call, and routes it to the kernels of one instruction set. This file itself uses none of them.
#include "api.h"

#include <cstring>

#include "layout.h"
#include "step_checks.h"

namespace lb {

extern const Kernels portable, avx2, avx_vnni, avx512_vnni, amx;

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
#if defined(LB_HAS_amx)
    &amx,
#else
    nullptr,
#endif
};

i64 runnable_levels() {
  CpuFeatures cpu = cpu_features();
#if defined(LB_EMULATE)
  cpu.avx_vnni = cpu.avx512_vnni = cpu.avx2;
#endif
#if defined(LB_AMX_STAND_IN)
  const bool runs_amx = std::getenv("LB_AMX_STAND_IN");  // The tests of the other levels leave it off.
#else
  const bool runs_amx = kBuilt[kAmx] && cpu.avx512_vnni && cpu.amx && request_amx();
#endif
  const bool runs[kLevelCount] = {true, cpu.avx2, cpu.avx_vnni, cpu.avx512_vnni, runs_amx};
  i64 levels = 0;
  for (i64 level = 0; level < kLevelCount; ++level) levels |= i64(runs[level] && kBuilt[level]) << level;
  return levels;
}

// The CPU is asked once, because cpuid takes microseconds in a virtual machine.
const i64 kLevels = runnable_levels();

// The step whose unfinished work lies in this thread's scratch memory. There is none while `resume` is 0.
struct PausedCall {
  i64 resume, level, threads;
  Stack stack;
  Step step;
};
thread_local PausedCall paused;

bool resumes(const PausedCall& call) { return !std::memcmp(&call, &paused, sizeof call); }

}  // namespace
}  // namespace lb

using namespace lb;

i64 lb_abi_version() { return kAbiVersion; }

const LayoutEntry* lb_layout() { return kLayout; }

i64 lb_levels() { return kLevels; }

i64 lb_step(i64 level, i64 threads, const Stack* stack, const Step* step, i64 resume) {
  StepChecks checks(kLevels, level, threads);
  checks.step_call(stack, step);
  if (checks.status()) return checks.status();
  if (resume && !resumes({resume, level, threads, *stack, *step})) return kBadResume;
  paused.resume = 0;
  const i64 next = kBuilt[level]->step(*stack, *step, resume, int(threads));
  if (next > 0) paused = {next, level, threads, *stack, *step};
  return next;
}

i64 lb_linear(i64 level, i64 threads, const Linear* linear, void* input, void* output, DType dtype,
              i64 tokens) {
  Checks checks(kLevels, level, threads);
  checks.linear_call(linear, {input, dtype}, {output, dtype}, tokens);
  if (checks.status()) return checks.status();
  paused.resume = 0;
  return kBuilt[level]->linear(*linear, {input, dtype}, {output, dtype}, tokens, int(threads));
}

i64 lb_quantize(i64 level, i64 threads, const Linear* target, void* source, DType dtype,
                const float* importance) {
  Checks checks(kLevels, level, threads);
  checks.quantize_call(target, {source, dtype}, importance);
  if (checks.status()) return checks.status();
  return kBuilt[level]->quantize(*target, {source, dtype}, importance, int(threads));
}

i64 lb_gather(i64 level, i64 threads, const Linear* table, const float* codebook, const i64* ids, i64 count,
              void* output, DType dtype) {
  Checks checks(kLevels, level, threads);
  checks.gather_call(table, codebook, ids, count, {output, dtype});
  if (checks.status()) return checks.status();
  kBuilt[level]->gather(*table, codebook, ids, count, {output, dtype}, int(threads));
  return kDone;
}

i64 lb_draw(i64 level, i64 threads, Draw* draw) {
  Checks checks(kLevels, level, threads);
  checks.draw_call(draw);
  if (checks.status()) return checks.status();
  paused.resume = 0;
  return kBuilt[level]->draw(*draw);
}

double lb_read_rate(i64 level, i64 threads, const void* data, i64 bytes) {
  Checks checks(kLevels, level, threads);
  checks.read_call(data, bytes);
  return checks.status() ? double(checks.status()) : kBuilt[level]->read_rate(data, bytes, int(threads));
}

double lb_multiply_rate(i64 level, i64 threads) {
  const Checks checks(kLevels, level, threads);
  return checks.status() ? double(checks.status()) : kBuilt[level]->multiply_rate(int(threads));
}
