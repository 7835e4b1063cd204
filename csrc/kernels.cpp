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

extern const Kernels LB_LEVEL;
const Kernels LB_LEVEL = {run_step, run_linear, quantize, gather, draw_tokens, read_rate, multiply_rate};

}  // namespace lb
