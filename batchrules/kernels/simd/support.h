// What the inner loops need from outside. They include nothing of PyTorch's, since they are
// compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <typeinfo>

namespace batchrules::simd {

enum class Path { kBaseline, kAvx2, kAvx512 };
// PyTorch's choice, which ATEN_CPU_CAPABILITY overrides.
Path path();
bool is_intel();
// Whether the AVX-512 path may use AMX. The first call asks the operating system for it.
bool has_matrix_unit();

// Each problem is a plain struct, and one .cpp file here specialises solve() for it.
// clang-format off
namespace baseline { template <class Problem> void solve(const Problem&); }
namespace avx2 { template <class Problem> void solve(const Problem&); }
namespace avx512 { template <class Problem> void solve(const Problem&); }
// clang-format on

// Each kind of problem counts its runs, so that a test can tell whether it reached the kernel.
size_t add_counter(const std::type_info& problem);
void count_run(size_t counter);
template <class Problem>
inline const size_t kCounter = add_counter(typeid(Problem));

template <class Problem>
void run(const Problem& problem) {
  count_run(kCounter<Problem>);
#ifdef __x86_64__
  if (path() == Path::kAvx512) return avx512::solve(problem);
  if (path() == Path::kAvx2) return avx2::solve(problem);
#endif
  baseline::solve(problem);
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
// The size of the fewest equal blocks of at most `limit` that cover `total`, in whole `unit`s.
constexpr int64_t even_block(int64_t total, int64_t limit, int64_t unit = 1) {
  return round_up(ceil_div(larger(total, 1), ceil_div(larger(total, 1), limit)), unit);
}

// Whether a result of this size is written faster past the cache (stream.h).
bool outgrows_cache(int64_t floats);

int64_t thread_count();
void run_tasks(int64_t count, int64_t cost, void (*body)(const void*, int64_t, int64_t),
               const void* context);

// Calls body(begin, end) on PyTorch's threads. `cost` is about the elements that one task touches.
template <class Body>
void parallel_for(int64_t count, int64_t cost, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_tasks(count, cost, call, &body);
}

void* allocate(size_t bytes);
void release(void* memory);

// Uninitialised memory, aligned for any vector.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(allocate(count * sizeof(T)))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

// An input with one block of memory a lane. The stride is 0 if all lanes share one block.
template <class T>
struct Lanes {
  const T* data = nullptr;
  int64_t stride = 0;
  const T* operator[](int64_t lane) const { return data ? data + lane * stride : nullptr; }
};

// A matrix a lane, with any strides.
struct Matrices {
  Lanes<float> lanes;
  int64_t row_stride, column_stride;
};

}  // namespace batchrules::simd
