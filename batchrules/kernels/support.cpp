#include "batchrules/kernels/simd/support.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/cpu/Utils.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Half.h>
#include <c10/util/Type.h>

#include <atomic>
#include <deque>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "batchrules/kernels/simd/norm.h"

namespace batchrules::simd {
namespace {

struct Counter {
  const std::type_info& problem;
  std::atomic<int64_t> runs = 0;
};

std::deque<Counter>& counters() {
  static auto* all = new std::deque<Counter>;
  return *all;
}

// PyTorch asks only for AMX's tiles. A virtual machine may offer them without the bfloat16 product.
bool multiplies_bfloat16_tiles() {
#if defined(__x86_64__) && !defined(BATCHRULES_NO_AMX)
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
#else
  return false;
#endif
}

std::atomic<bool> matrix_unit_allowed = true;

}  // namespace

size_t add_counter(const std::type_info& problem) {
  counters().emplace_back(problem);
  return counters().size() - 1;
}

void count_run(size_t counter) { counters()[counter].runs.fetch_add(1, std::memory_order_relaxed); }

Path path() {
  static const Path chosen = [] {
    const auto capability = at::get_cpu_capability();
    if (capability == "AVX512") return Path::kAvx512;
    return capability == "AVX2" ? Path::kAvx2 : Path::kBaseline;
  }();
  return chosen;
}

bool has_matrix_unit() {
  static const bool granted = multiplies_bfloat16_tiles() && at::cpu::init_amx();
  return granted && matrix_unit_allowed.load(std::memory_order_relaxed);
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool outgrows_cache(int64_t floats) {
#ifdef __x86_64__
  // A Xeon's core writes no faster to the level 3 cache than to memory.
  static const bool xeon = is_intel() && __builtin_cpu_supports("avx512f");
  if (xeon) return floats >= 1 << 19;
#endif
  return floats >= 3 << 20;
}

int64_t thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void run_tasks(int64_t count, int64_t cost, void (*body)(const void*, int64_t, int64_t),
               const void* context) {
  constexpr int64_t kWorthAThread = 16384;
  const int64_t grain = larger(1, kWorthAThread / larger(cost, 1));
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) { body(context, begin, end); });
}

float from_half(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }

uint16_t to_half(float value) { return c10::Half(value).x; }

void* allocate(size_t bytes) { return c10::alloc_cpu(bytes); }

void release(void* memory) { c10::free_cpu(memory); }

}  // namespace batchrules::simd

// A line for each kind of problem: its type, a tab, and its runs.
extern "C" C10_EXPORT const char* batchrules_kernel_calls() {
  thread_local std::string lines;
  lines.clear();
  for (const auto& [problem, runs] : batchrules::simd::counters()) {
    lines += c10::str(c10::demangle(problem.name()), "\t", runs.load(), "\n");
  }
  return lines.c_str();
}

extern "C" C10_EXPORT const char* batchrules_vector_path() {
  constexpr const char* kNames[] = {"baseline", "avx2", "avx512"};
  return kNames[static_cast<int>(batchrules::simd::path())];
}

// For the benchmark that times products with AMX and without. Returns whether they now use it.
extern "C" C10_EXPORT int batchrules_allow_amx(int allowed) {
  using namespace batchrules::simd;
  matrix_unit_allowed = allowed;
  return path() == Path::kAvx512 && has_matrix_unit();
}
