// Copies a product's operands into the order in which its innermost loop reads them.
#pragma once
#include "vectors.h"

constexpr Index STRIP = 6;  // rows of a result whose sums stay in registers

// One of the two strides is 1.
struct Matrix {
  const float* data;
  Index per_row, per_column;

  const float* at(Index row, Index column) const {
    return data + row * per_row + column * per_column;
  }
  Matrix from(Index row, Index column) const { return {at(row, column), per_row, per_column}; }
};

INLINE void transpose_four(const float* from, Index from_stride, float* to, Index to_stride) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const Four a = *(const Four*)from, b = *(const Four*)(from + from_stride);
  const Four c = *(const Four*)(from + 2 * from_stride), d = *(const Four*)(from + 3 * from_stride);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) *(Four*)(to + i * to_stride) = Four{a[i], b[i], c[i], d[i]};
}

// Into [columns / PANEL, depth, PANEL], with zeros past the last column.
static void copy_panels(Matrix right, Index depth, Index columns, float* panels) {
  const Index whole = columns / PANEL * PANEL;
  const Index steps = right.per_column == 1 ? depth : depth / 4 * 4;
  if (right.per_column == 1) {
    for (Index step = 0; step < steps; ++step)
      for (Index c = 0; c < whole; c += PANEL) {
        __builtin_prefetch(right.at(step + 8, c));
        store(panels + c * depth + step * PANEL, load(right.at(step, c)));
        store(panels + c * depth + step * PANEL + LANES, load(right.at(step, c + LANES)));
      }
  } else {
    for (Index c = 0; c < whole; c += PANEL)
      for (Index step = 0; step < steps; step += 4)
        for (Index i = 0; i < PANEL; i += 4) {
          // Over a cache line's steps, this asks for that line of each of the next panel's columns.
          __builtin_prefetch(right.at(step / LINE * LINE, c + PANEL + i + step / 4 % 4));
          float* to = panels + c * depth + step * PANEL + i;
          transpose_four(right.at(step, c + i), right.per_column, to, PANEL);
        }
  }
  for (Index c = 0; c < columns; c += PANEL)
    for (Index step = c < whole ? steps : 0; step < depth; ++step)
      for (Index i = 0; i < PANEL; ++i)
        panels[c * depth + step * PANEL + i] = c + i < columns ? *right.at(step, c + i) : 0;
}

// A transposed left operand, into [rows / STRIP, depth, STRIP].
static void copy_strips(Matrix left, Index rows, Index depth, float* strips) {
  const Index whole = rows / STRIP * STRIP;
  for (Index step = 0; step < depth; ++step) {
    for (Index r = 0; r < rows + LINE; r += LINE) __builtin_prefetch(left.at(r, step + 16));
    const float* from = left.at(0, step);
    float* to = strips + step * STRIP;
    for (Index r = 0; r < whole; r += STRIP) memcpy(to + r * depth, from + r, 4 * STRIP);
    for (Index r = whole; r < rows; ++r) to[whole * depth + r - whole] = from[r];
  }
}
