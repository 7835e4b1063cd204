// The kernels of one instruction set. The build compiles this file once per level, with LB_LEVEL as its name.
//
// All of it lives in unnamed namespaces, so the linker cannot hand one level's code to another.
#include "kernels/draw.h"
#include "kernels/gather.h"
#include "kernels/limits.h"
#include "kernels/linear.h"
#include "kernels/quantize.h"
#include "kernels/step.h"

namespace lb {
namespace {

template <bool kHaveAmx>
constexpr Kernels kernels() {
  return {[](const Stack& stack, const Step& step, i64 resume, int threads) {
            return run_step(stack, step, resume, {threads, kHaveAmx});
          },
          [](const Linear& linear, Array input, Array output, i64 tokens, int threads) {
            return run_linear(linear, input, output, tokens, {threads, kHaveAmx});
          },
          quantize,
          gather,
          draw_tokens,
          read_rate,
          multiply_rate};
}

}  // namespace

extern const Kernels LB_LEVEL;
const Kernels LB_LEVEL = kernels<false>();

// AMX adds one inner loop to the kernels of AVX-512-VNNI, so they share a copy of the rest.
#if defined(LB_AMX)
extern const Kernels amx;
const Kernels amx = kernels<true>();
#endif

}  // namespace lb
