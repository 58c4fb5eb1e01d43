// The entry points that ../native.py loads, and how their work is cut up for caches and threads.
#include "product.h"
#include "scaling.h"

namespace {

constexpr int64_t FEW_ROWS = 3;              // up to here, packing the weights does not pay
constexpr int64_t CHUNK_ROWS = 1024;         // quantised at a time, to stay in the last cache
constexpr int64_t PANEL_BYTES = 256 * 1024;  // packed at a time, to stay in a core's L2
constexpr int64_t MOST_COLUMNS = 256;

// Some rows of the input, quantised. With `call.quantised`, they are taken from there.
struct Chunk {
    int64_t row, rows, depth, stride;
    int8_t* inputs;
    float *scales, *outliers;
    SafeRow* safe;

    Chunk(const Call& call, int64_t first) : row(first), depth(padded(call.inputs)) {
        static thread_local Scratch<int8_t> bytes;
        static thread_local Scratch<float> floats;
        static thread_local std::vector<SafeRow> safe_rows(CHUNK_ROWS);
        rows = std::min(CHUNK_ROWS, call.rows - first);
        stride = padded(depth, 128) + 64;  // an odd number of cache lines spreads rows over sets
        inputs = bytes.take(padded(rows, TILE_ROWS) * stride);
        scales = floats.take(rows * (1 + call.outliers));
        outliers = scales + rows;
        safe = safe_rows.data();
    }

    void fill(const Call& call, int64_t r) const {
        int8_t* to = inputs + r * stride;
        if (r >= rows) {
            std::memset(to, 0, depth);
        } else if (call.quantised) {
            std::memcpy(to, call.quantised + (row + r) * depth, depth);
        } else {
            scales[r] = quantise_row(call, row + r, to);
            gather_outliers(call, row + r, outliers + r * call.outliers);
        }
    }

    // With `call.sums`, the integers themselves are the result.
    void emit(const Call& call, int64_t r, int64_t column, int64_t columns,
              const int32_t* sums) const {
        const int64_t count = std::min<int64_t>(TILE_ROWS, rows - r);
        if (!call.sums)
            return finish(call, {row + r, count, column, columns, sums, MOST_COLUMNS, scales + r,
                                 outliers + r * call.outliers});
        for (int64_t i = 0; i < count; i++)
            std::copy_n(sums + i * MOST_COLUMNS, columns,
                        call.sums + (row + r + i) * padded(call.outputs) + column);
    }
};

void multiply_few(const Call& call, const Chunk& chunk) {
    for (int64_t r = 0; r < chunk.rows; r++) chunk.fill(call, r);
    const int64_t outputs = padded(call.outputs);
#pragma omp parallel for num_threads(call.threads) schedule(static)
    for (int64_t column = 0; column < outputs; column += 16) {
        int32_t sums[FEW_ROWS * MOST_COLUMNS];
        for (int64_t n = 0; n < 16; n += 4)
            for (int64_t r = 0; r < chunk.rows; r++)
                multiply_row(chunk.inputs + r * chunk.stride,
                             call.weights + (column + n) * chunk.depth, chunk.depth,
                             sums + r * MOST_COLUMNS + n);
        chunk.emit(call, 0, column, 16, sums);
    }
}

void multiply_columns(const Call& call, const Chunk& chunk, int64_t column, int64_t columns) {
    static thread_local Scratch<uint8_t> scratch;
    const int64_t depth = chunk.depth;
    uint8_t* panels = scratch.take(columns * depth);
    if (call.transposed)
        pack_columns(call.weights + column, padded(call.outputs), depth, columns, panels);
    else
        pack_rows(call.weights + column * depth, depth, columns, panels);
    alignas(64) int32_t sums[TILE_ROWS * MOST_COLUMNS];
    for (int64_t r = 0; r < chunk.rows; r += TILE_ROWS) {
        for (int64_t n = 0; n < columns; n += 16)
            multiply_tile(chunk.inputs + r * chunk.stride, chunk.stride, chunk.safe + r,
                          panels + n * depth, depth, sums + n, MOST_COLUMNS);
        chunk.emit(call, r, column, columns, sums);
    }
}

void multiply_many(const Call& call, const Chunk& chunk) {
    const int64_t outputs = padded(call.outputs);
    const int64_t most = std::clamp<int64_t>(PANEL_BYTES / chunk.depth / 16 * 16, 16, MOST_COLUMNS);
    const int64_t blocks = padded(padded(outputs, most) / most, call.threads);
    const int64_t panels = outputs / 16;
#pragma omp parallel num_threads(call.threads)
    {
#pragma omp for schedule(static)
        for (int64_t r = 0; r < padded(chunk.rows, TILE_ROWS); r++) {
            chunk.fill(call, r);
            make_safe(chunk.inputs + r * chunk.stride, chunk.depth, chunk.safe[r]);
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t block = 0; block < blocks; block++) {
            const int64_t first = block * panels / blocks, last = (block + 1) * panels / blocks;
            if (last > first) multiply_columns(call, chunk, 16 * first, 16 * (last - first));
        }
    }
}

}  // namespace

extern "C" {

// input -> output, or quantised -> sums.
void multiply(const Call* call) {
    for (int64_t row = 0; row < call->rows; row += CHUNK_ROWS) {
        const Chunk chunk(*call, row);
        if (chunk.rows <= FEW_ROWS && !call->transposed)
            multiply_few(*call, chunk);
        else
            multiply_many(*call, chunk);
    }
}

// input -> quantised and row_scales.
void quantise(const Call* call) {
#pragma omp parallel for num_threads(call->threads) schedule(static)
    for (int64_t row = 0; row < call->rows; row++)
        call->row_scales[row] =
            quantise_row(*call, row, call->quantised + row * padded(call->inputs));
}

// sums and row_scales, with the outliers of input -> output.
void dequantise(const Call* call) {
    const int64_t outputs = padded(call->outputs);
#pragma omp parallel for num_threads(call->threads) schedule(static)
    for (int64_t row = 0; row < call->rows; row += TILE_ROWS) {
        static thread_local Scratch<float> scratch;
        const int64_t rows = std::min<int64_t>(TILE_ROWS, call->rows - row);
        float* outliers = scratch.take(rows * call->outliers);
        for (int64_t r = 0; r < rows; r++)
            gather_outliers(*call, row + r, outliers + r * call->outliers);
        finish(*call, {row, rows, 0, outputs, call->sums + row * outputs, outputs,
                       call->row_scales + row, outliers});
    }
}
}
