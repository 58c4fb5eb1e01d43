// Vectors of floats, in the compiler's portable notation.
#pragma once
#include <cstdint>
#include <cstring>
#include <vector>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define INLINE inline __attribute__((always_inline))

using Index = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));

constexpr Index LINE = 16;          // floats in a cache line
constexpr Index PANEL = 2 * LANES;  // columns of a product whose sums stay in registers

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index rounded_up(Index n, Index unit) { return (n + unit - 1) / unit * unit; }

// Room for this many floats, until the thread's next call.
static float* thread_space(size_t floats) {
  static thread_local std::vector<float> space;
  if (space.size() < floats + LINE) space.resize(floats + LINE);
  return (float*)rounded_up((Index)space.data(), 4 * LINE);
}

INLINE Floats all(float value) { return value - Floats{}; }

// The lanes past `count` are zero.
INLINE Floats load(const float* from, Index count = LANES) {
  if (count == LANES) return *(const Unaligned*)from;
  Floats value{};
  memcpy(&value, from, 4 * count);
  return value;
}

INLINE void store(float* to, Floats value, Index count = LANES) {
  if (count == LANES) {
    *(Unaligned*)to = value;
    return;
  }
  const Floats copy = value;  // keeps `value` itself in a register
  memcpy(to, &copy, 4 * count);
}

// Calls visit(start, count) on each vector of `size` floats. Only the last may be short.
template <class Visit>
INLINE __attribute__((flatten)) void each_vector(Index size, Visit visit) {
  Index start = 0;
  for (; start + LANES <= size; start += LANES) visit(start, LANES);
  if (start < size) visit(start, size - start);
}

INLINE float sum_of(Floats value) {
  float sum = 0;
  for (int lane = 0; lane < LANES; ++lane) sum += value[lane];
  return sum;
}

INLINE float largest_of(Floats value) {
  float largest = value[0];
  for (int lane = 1; lane < LANES; ++lane) largest = value[lane] > largest ? value[lane] : largest;
  return largest;
}

// As 2^n e^r, with r in [-ln 2 / 2, ln 2 / 2] and e^r from its series. NaN stays NaN.
INLINE Floats exponential(Floats given) {
  const float lowest = -87, highest = 88;
  const float shift = 3 << 22;  // adding it leaves the nearest whole number in the low bits
  Floats x = given < lowest ? all(lowest) : given;
  x = x > highest ? all(highest) : x;
  const Floats shifted = x * 1.44269504f + shift, n = shifted - shift;
  const Floats r = x - n * (355.f / 512) + n * 2.12194440e-4f;  // ln 2 in two parts, one exact
  Floats series = r * (1.f / 5040) + 1.f / 720;
  series = ((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
  const Floats power = (Floats)((((Ints)shifted - (Ints)all(shift)) + 127) << 23);
  return given < lowest ? Floats{} : series * power;
}
