// From floats to int8, and from int32 sums back to floats, each in one visit to memory.
#pragma once
#include "call.h"

inline int64_t bytes_of(int64_t dtype) { return dtype == FP32 ? 4 : 2; }

inline __m256 load_floats(const char* from, int64_t dtype) {
    if (dtype == FP32) return _mm256_loadu_ps((const float*)from);
    if (dtype == FP16) return _mm256_cvtph_ps(load128(from));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(from)), 16));
}

// The first `count` of eight values; the rest are zero.
inline __m256 load_floats(const char* from, int64_t dtype, int64_t count) {
    if (count >= 8) return load_floats(from, dtype);
    char edge[32] = {};
    if (count > 0) std::memcpy(edge, from, count * bytes_of(dtype));
    return load_floats(edge, dtype);
}

inline float load_float(const char* from, int64_t dtype) {
    if (dtype == FP32) return *(const float*)from;
    uint16_t half = *(const uint16_t*)from;
    if (dtype == FP16) return _cvtsh_ss(half);
    return _mm_cvtss_f32(_mm_castsi128_ps(_mm_cvtsi32_si128(uint32_t(half) << 16)));
}

inline void store_floats(char* to, __m256 values, int64_t dtype) {
    if (dtype == FP32) return _mm256_storeu_ps((float*)to, values);
    if (dtype == FP16) return store128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    bits = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    bits = _mm256_srli_epi32(_mm256_or_si256(bits, is_nan), 16);
    store128(to, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
}

inline void store_floats(char* to, __m256 values, int64_t dtype, int64_t count) {
    if (count >= 8) return store_floats(to, values, dtype);
    char edge[32];
    store_floats(edge, values, dtype);
    if (count > 0) std::memcpy(to, edge, count * bytes_of(dtype));
}

// Writes the padded int8 row and returns its scale, bit for bit as `Backend.quantise` does.
inline float quantise_row(const Call& call, int64_t row, int8_t* to) {
    static thread_local Scratch<float> scratch;
    const int64_t inputs = call.inputs, width = padded(inputs), dtype = call.dtype;
    const char* from = (const char*)call.input + row * inputs * bytes_of(dtype);
    const float* factors = call.input_factors;
    float* values = scratch.take(width);

    // Magnitudes are compared as integers, where NaN is the largest and so reaches the scale.
    __m256i largest = _mm256_castps_si256(_mm256_set1_ps(1e-30f));
    for (int64_t i = 0; i < width; i += 8) {
        __m256 x = load_floats(from + i * bytes_of(dtype), dtype, inputs - i);
        if (factors) x = _mm256_mul_ps(x, load_floats((const char*)(factors + i), FP32, inputs - i));
        _mm256_store_ps(values + i, x);
        __m256i magnitude = _mm256_and_si256(_mm256_castps_si256(x), _mm256_set1_epi32(INT32_MAX));
        largest = _mm256_max_epi32(largest, magnitude);
    }
    int32_t lanes[8];
    store256(lanes, largest);
    float scale;
    std::memcpy(&scale, std::max_element(lanes, lanes + 8), sizeof scale);
    scale *= 1.0f / 127;

    const __m256 inverse = _mm256_set1_ps(1 / scale);
    for (int64_t i = 0; i < width; i += 16) {
        __m256i low = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_load_ps(values + i), inverse));
        __m256i high = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_load_ps(values + i + 8), inverse));
        __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
        store128(to + i, _mm_packs_epi16(_mm256_castsi256_si128(words),
                                         _mm256_extracti128_si256(words, 1)));
    }
    return scale;
}

inline void gather_outliers(const Call& call, int64_t row, float* to) {
    const int64_t size = bytes_of(call.dtype);
    const char* from = (const char*)call.input + row * call.inputs * size;
    for (int64_t i = 0; i < call.outliers; i++)
        to[i] = load_float(from + call.columns[i] * size, call.dtype);
}

// Some rows and columns of the integer product, and what turns them into output.
struct Block {
    int64_t row, rows, column, columns;  // `column` and `columns` are multiples of 16
    const int32_t* sums;
    int64_t stride;
    const float* row_scales;  // these two start at `row`
    const float* outlier_inputs;
};

// Every path ends here, with the same operations in the same order for each element, so a row's
// result does not depend on how many rows came with it.
template <int ROWS>
inline void finish_rows(const Call& call, const Block& block, int64_t first) {
    const int64_t dtype = call.dtype, outputs = call.outputs, outliers = call.outliers;
    const float* outlier_inputs = block.outlier_inputs + first * outliers;
    for (int64_t offset = 0; offset < block.columns; offset += 16) {
        const int64_t column = block.column + offset;
        __m256 y[ROWS][2];
        for (int r = 0; r < ROWS; r++)
            for (int half = 0; half < 2; half++) {
                const int32_t* sums = block.sums + (first + r) * block.stride + offset + 8 * half;
                __m256 scale = _mm256_set1_ps(block.row_scales[first + r]);
                if (call.output_scales)
                    scale *= _mm256_loadu_ps(call.output_scales + column + 8 * half);
                y[r][half] = _mm256_cvtepi32_ps(load256(sums)) * scale;
                if (call.bias) y[r][half] += _mm256_loadu_ps(call.bias + column + 8 * half);
            }
        for (int64_t i = 0; i < outliers; i++) {
            const float* kept = call.kept + i * padded(outputs) + column;
            const __m256 low = _mm256_loadu_ps(kept), high = _mm256_loadu_ps(kept + 8);
            for (int r = 0; r < ROWS; r++) {
                const __m256 x = _mm256_set1_ps(outlier_inputs[r * outliers + i]);
                y[r][0] = _mm256_fmadd_ps(x, low, y[r][0]);
                y[r][1] = _mm256_fmadd_ps(x, high, y[r][1]);
            }
        }
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++) {
            const int64_t at = (block.row + first + r) * outputs + column;
            char* to = (char*)call.output + at * bytes_of(dtype);
            store_floats(to, y[r][0], dtype, outputs - column);
            store_floats(to + 8 * bytes_of(dtype), y[r][1], dtype, outputs - column - 8);
        }
    }
}

inline void finish(const Call& call, const Block& block) {
    int64_t row = 0;
    for (; row + 4 <= block.rows; row += 4) finish_rows<4>(call, block, row);
    for (; row < block.rows; row++) finish_rows<1>(call, block, row);
}
