// Everything that depends on the compiler, the processor family or the operating system.
#pragma once

#include <cstdint>
#include <cstdlib>

#if defined(__x86_64__) || defined(_M_X64)
#define LB_X86 1
#else
#define LB_X86 0
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#define LB_NOINLINE __declspec(noinline)
#else
#define LB_NOINLINE __attribute__((noinline))
#if LB_X86
#include <cpuid.h>
#endif
#endif

// Forced inlining keeps vectors in registers. Where they cannot be there anyway, it only slows the build.
#if defined(LB_LEVEL_portable) || defined(LB_EMULATE) || defined(__SANITIZE_ADDRESS__) || \
    (defined(__GNUC__) && !defined(__OPTIMIZE__))
#define LB_INLINE inline
#define LB_LAMBDA
#elif defined(_MSC_VER)
#define LB_INLINE __forceinline
#define LB_LAMBDA
#else
#define LB_INLINE inline __attribute__((always_inline))
#define LB_LAMBDA __attribute__((always_inline))
#endif

#if defined(_WIN32)
#define LB_EXPORT __declspec(dllexport)
extern "C" __declspec(dllimport) int __stdcall SwitchToThread();
extern "C" __declspec(dllimport) unsigned long __stdcall FlsAlloc(void(__stdcall* at_thread_exit)(void*));
extern "C" __declspec(dllimport) int __stdcall FlsSetValue(unsigned long slot, void* value);
#else
#include <sched.h>
#define LB_EXPORT __attribute__((visibility("default")))
#endif

#if defined(__linux__)
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// SIMDe lets the tests run an instruction set that the machine lacks.
#if defined(LB_EMULATE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtepi8_epi32(bytes) simde_mm512_cvtepi16_epi32(_mm256_cvtepi8_epi16(bytes))
#elif LB_X86 && defined(__GNUC__) && !defined(__clang__)
// gcc 12 warns about the undefined vectors in its own AVX-512 header (bug 105593).
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif LB_X86
#include <immintrin.h>
#endif

// Pins a sum in its register. Otherwise gcc reassociates unrolled integer additions and spills them.
#if defined(__GNUC__) && LB_X86 && !defined(LB_EMULATE)
#define LB_PIN(vector) asm("" : "+v"(vector))
#else
#define LB_PIN(vector) (void)0
#endif

// The compiler moves no load or store across this, and keeps no loaded value for later.
#if defined(__GNUC__)
#define LB_COMPILER_FENCE() asm volatile("" ::: "memory")
#else
#define LB_COMPILER_FENCE() (void)0
#endif

namespace lb {
namespace {

// A prefetch never faults, so the address may lie past the end of its buffer. A function that does nothing
// but prefetch must be LB_INLINE, or gcc drops its calls.
LB_INLINE void prefetch(const void* base, std::int64_t offset) {
  auto* address = reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(base) + offset);
#if defined(__GNUC__)
  __builtin_prefetch(address, 0, 3);
#elif LB_X86
  _mm_prefetch(address, _MM_HINT_T0);
#endif
}

// For data that is needed a little later: it waits in the second-level cache.
LB_INLINE void prefetch_far(const void* base, std::int64_t offset) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(base) + offset), 0, 2);
#else
  prefetch(base, offset);
#endif
}

// For memory that is about to be written. A plain prefetch leaves a line shared with the cores that last read
// it, and the store then waits for them. An x86-64 that lacks the instruction ignores it.
LB_INLINE void prefetch_to_write(const void* base, std::int64_t offset) {
#if defined(__GNUC__) && LB_X86
  asm volatile("prefetchw (%0)" ::"r"(reinterpret_cast<std::uintptr_t>(base) + offset));
#else
  prefetch(base, offset);
#endif
}

// For data that is read once: it passes through without pushing the interpreter out of the cache.
LB_INLINE void prefetch_once(const void* base, std::int64_t offset) {
#if defined(__GNUC__)
  __builtin_prefetch(reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(base) + offset), 0, 0);
#else
  prefetch(base, offset);
#endif
}

inline void spin_once() {
#if LB_X86 && defined(_MSC_VER)
  _mm_pause();
#elif LB_X86
  __builtin_ia32_pause();
#endif
}

inline void yield_thread() {
#if defined(_WIN32)
  SwitchToThread();
#else
  sched_yield();
#endif
}

// Frees this memory when the calling thread ends, in place of what the thread passed before. It may be null.
inline void free_at_thread_exit(void* data) {
#if defined(_WIN32)
  // MinGW may free a thread_local object before it runs that object's destructor (gcc bug 83562).
  static const unsigned long slot = FlsAlloc(std::free);
  FlsSetValue(slot, data);
#else
  thread_local struct Owner {
    void* data = nullptr;
    ~Owner() { std::free(data); }
  } owner;
  owner.data = data;
#endif
}

struct CpuFeatures {
  bool avx2, avx_vnni, avx512_vnni, amx, amd;
};

// What the processor has and the operating system saves the registers for.
inline CpuFeatures cpu_features() {
#if LB_X86
  enum { kEax, kEbx, kEcx, kEdx };
  auto cpuid = [](int leaf, int subleaf, int reg) {
    unsigned out[4] = {};
#if defined(_MSC_VER)
    __cpuidex(reinterpret_cast<int*>(out), leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, out[0], out[1], out[2], out[3]);
#endif
    return out[reg];
  };
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  constexpr unsigned kFmaOsxsaveAvxF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
  constexpr unsigned kAvx512FDqBwVl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
  constexpr unsigned kAmxTileInt8 = 1u << 24 | 1u << 25, kTileState = 1u << 17 | 1u << 18;
  if (cpuid(0, 0, kEax) < 7 || !has(cpuid(1, 0, kEcx), kFmaOsxsaveAvxF16c)) return {};
#if defined(_MSC_VER)
  unsigned saved = unsigned(_xgetbv(0));
#else
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#endif
  if (!has(saved, 0x6) || !has(cpuid(7, 0, kEbx), 1u << 5)) return {};
  return {true, cpuid(7, 0, kEax) >= 1 && has(cpuid(7, 1, kEax), 1u << 4),
          has(saved, 0xe6) && has(cpuid(7, 0, kEbx), kAvx512FDqBwVl) && has(cpuid(7, 0, kEcx), 1u << 11),
          has(saved, kTileState) && has(cpuid(7, 0, kEdx), kAmxTileInt8),
          cpuid(0, 0, kEbx) == 0x68747541 /* "Auth" */};
#else
  return {};
#endif
}

// Linux lets a process use the tile registers only once it has asked for them.
inline bool request_amx() {
#if defined(__linux__) && LB_X86
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(_WIN32)
  return true;
#else
  return false;
#endif
}

inline bool is_amd() {
  static const bool amd = cpu_features().amd;
  return amd;
}

// Measured on AMD only. Elsewhere that hint may bypass the hardware prefetcher, so the plain one is used.
inline bool prefetch_once_is_fast() { return is_amd(); }

// AMD's cores have two vector units beside those that multiply, so a few masks and shifts cost them no time.
inline bool has_spare_vector_units() { return is_amd(); }

// Asks for huge pages within that memory, where the system has them.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::uintptr_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHugePage - 1) / kHugePage * kHugePage,
                       end = (start + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace
}  // namespace lb
