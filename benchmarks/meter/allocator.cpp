// Counts the bytes of live CPU tensors, in every thread. torch's profiler misses gloo's threads.
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

constexpr size_t kHeader = 64;  // holds the size, and keeps torch's alignment
std::atomic<int64_t> live{0}, peak{0};

void release(void* data) {
  char* block = static_cast<char*>(data) - kHeader;
  live -= *reinterpret_cast<int64_t*>(block);
  std::free(block);
}

struct Counting final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* block = nullptr;
    if (posix_memalign(&block, kHeader, size + kHeader)) throw std::bad_alloc();
    *static_cast<int64_t*>(block) = size;
    int64_t now = live += size, seen = peak;
    while (now > seen && !peak.compare_exchange_weak(seen, now)) {
    }
    void* data = static_cast<char*>(block) + kHeader;
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

extern "C" void start_counting() { c10::SetCPUAllocator(new Counting, 1); }

// The peak since the last call.
extern "C" int64_t take_peak() { return peak.exchange(live); }
