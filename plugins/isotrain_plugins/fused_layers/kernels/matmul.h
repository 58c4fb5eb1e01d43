// A general matrix product, whose result does not depend on the number of threads.
//
// Each thread takes a rectangle of the result. It copies a block of the right operand into panels
// that stay in its L2 cache, and runs the left operand past them, a strip at a time.
#pragma once
#include "panels.h"

constexpr Index MOST_DEPTH = 384;          // a strip of this depth stays in L1
constexpr Index BLOCK_FLOATS = 48 * 1024;  // of the right operand
constexpr Index BAND = 8 * STRIP;          // rows of a transposed left operand: three cache lines

struct Target {
  float* data;
  const float* addend;  // null, the result itself, or another matrix of its shape
  Index per_row;

  Target from(Index row, Index column) const {
    const Index place = row * per_row + column;
    return {data + place, addend ? addend + place : nullptr, per_row};
  }
};

template <Index ROWS>
INLINE void write_tile(const Floats (&sums)[ROWS][2], Target target, Index columns) {
#pragma GCC unroll 12
  for (Index i = 0; i < 2 * ROWS; ++i) {
    const Index place = i / 2 * target.per_row + i % 2 * LANES;
    const Index n = most(0, least(LANES, columns - i % 2 * LANES));
    const Floats sum = sums[i / 2][i % 2];
    store(target.data + place, target.addend ? sum + load(target.addend + place, n) : sum, n);
  }
}

// `left` is a strip from `copy_strips` if COPIED, and else has its rows `stride` apart.
template <Index ROWS, bool COPIED>
static void strip(const float* left, Index stride, const float* panels, Index depth, Index columns,
                  Target target) {
  const Index per_row = COPIED ? 1 : stride, per_step = COPIED ? STRIP : 1;
  for (Index column = 0; column < columns; column += PANEL) {
    const Target tile = target.from(0, column);
    for (Index r = 0; r < ROWS; ++r) __builtin_prefetch(tile.data + r * tile.per_row, 1);
    if (!COPIED && column < STRIP * PANEL)  // one row of the next strip for each panel
      for (Index i = 0; i < depth; i += LINE)
        __builtin_prefetch(left + (STRIP + column / PANEL) * per_row + i, 0, 2);
    const float *a = left, *b = panels + column * depth;
    Floats sums[ROWS][2] = {};
#pragma GCC unroll 4
    for (Index step = 0; step < depth; ++step, a += per_step, b += PANEL) {
      const Floats low = load(b), high = load(b + LANES);
#pragma GCC unroll 6
      for (Index r = 0; r < ROWS; ++r) {
        sums[r][0] += a[r * per_row] * low;
        sums[r][1] += a[r * per_row] * high;
      }
    }
    if (column + PANEL <= columns)
      write_tile(sums, tile, PANEL);
    else
      write_tile(sums, tile, columns - column);
  }
}

template <bool COPIED>
static void band(const float* left, Index stride, const float* panels, Index rows, Index depth,
                 Index columns, Target target) {
  for (Index row = 0; row < rows;) {
    const float* a = left + row / STRIP * STRIP * stride + row % STRIP * (COPIED ? 1 : stride);
    const Index taken = rows - row >= STRIP ? STRIP : rows - row >= 2 ? 2 : 1;
    const auto run = taken == STRIP ? strip<STRIP, COPIED>
                     : taken == 2   ? strip<2, COPIED>
                                    : strip<1, COPIED>;
    run(a, stride, panels, depth, columns, target.from(row, 0));
    row += taken;
  }
}

// The size of the fewest equal parts that are within the limit.
INLINE Index even_part(Index size, Index limit) {
  return (size - 1) / ((size - 1) / limit + 1) + 1;
}

static void rectangle(Matrix left, Matrix right, Target target, Index rows, Index columns,
                      Index depth) {
  float* strips = thread_space(MOST_DEPTH * (BAND + PANEL) + BLOCK_FLOATS);
  float* panels = strips + MOST_DEPTH * BAND;
  const Index block_depth = even_part(depth, MOST_DEPTH);
  const Index block_width = rounded_up(even_part(columns, BLOCK_FLOATS / block_depth), PANEL);
  for (Index column = 0; column < columns; column += block_width)
    for (Index step = 0; step < depth; step += block_depth) {
      const Index width = least(block_width, columns - column);
      const Index steps = least(block_depth, depth - step);
      Target block = target.from(0, column);
      if (step) block.addend = block.data;
      copy_panels(right.from(step, column), steps, width, panels);
      if (left.per_column == 1) {
        band<false>(left.at(0, step), left.per_row, panels, rows, steps, width, block);
        continue;
      }
      for (Index row = 0; row < rows; row += BAND) {
        const Index height = least(BAND, rows - row);
        copy_strips(left.from(row, step), height, steps, strips);
        band<true>(strips, steps, panels, height, steps, width, block.from(row, 0));
      }
    }
}

// result[rows, columns] = left[rows, depth] right[depth, columns] + addend. No size is 0.
extern "C" void matmul(Index threads, Index rows, Index columns, Index depth, const float* left,
                       Index left_per_row, Index left_per_column, const float* right,
                       Index right_per_row, Index right_per_column, const float* addend,
                       float* result) {
  const auto edges = [&](Index across) { return rows * across + columns * (threads / across); };
  Index across = 1;  // the squarest rectangles read the least
  for (Index n = 2; n <= threads; ++n)
    if (threads % n == 0 && edges(n) < edges(across)) across = n;
  const Index height = rounded_up((rows - 1) / (threads / across) + 1, STRIP);
  const Index width = rounded_up((columns - 1) / across + 1, PANEL);
#pragma omp parallel for num_threads(threads)
  for (Index part = 0; part < threads; ++part) {
    const Index row = part / across * height, column = part % across * width;
    if (row < rows && column < columns)
      rectangle(Matrix{left, left_per_row, left_per_column}.from(row, 0),
                Matrix{right, right_per_row, right_per_column}.from(0, column),
                Target{result, addend, columns}.from(row, column), least(height, rows - row),
                least(width, columns - column), depth);
  }
}
