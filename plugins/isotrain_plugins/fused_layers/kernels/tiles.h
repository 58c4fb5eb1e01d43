// Attention's small matrix products, on operands that are padded to whole tiles.
#pragma once
#include "vectors.h"

constexpr Index TILE_ROWS = 4;

// Element (row, step) is at data[row * per_row + step * per_step].
struct Left {
  const float* data;
  Index per_row, per_step;
};

// Element (step, column) is at data[column / PANEL * per_panel + step * per_step + column % PANEL].
struct Right {
  const float* data;
  Index per_step, per_panel;
};

// result[rows, columns] = left[rows, depth] right[depth, columns], plus what it held if `add`.
static void multiply(Left left, Right right, float* result, Index per_row, Index rows,
                     Index columns, Index depth, bool add) {
  for (Index column = 0; column < columns; column += PANEL)
    for (Index row = 0; row < rows; row += TILE_ROWS) {
      const float* a = left.data + row * left.per_row;
      const float* b = right.data + column / PANEL * right.per_panel;
      Floats sums[TILE_ROWS][2] = {};
      for (Index step = 0; step < depth; ++step, a += left.per_step, b += right.per_step) {
        const Floats low = load(b), high = load(b + LANES);
#pragma GCC unroll 4
        for (Index r = 0; r < TILE_ROWS; ++r) {
          sums[r][0] += a[r * left.per_row] * low;
          sums[r][1] += a[r * left.per_row] * high;
        }
      }
#pragma GCC unroll 4
      for (Index r = 0; r < TILE_ROWS; ++r) {
        float* to = result + (row + r) * per_row + column;
        store(to, add ? sums[r][0] + load(to) : sums[r][0]);
        store(to + LANES, add ? sums[r][1] + load(to + LANES) : sums[r][1]);
      }
    }
}
