// The arguments of every entry point. `Call` in ../native.py mirrors this, field for field.
#pragma once
#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

enum Dtype : int64_t { FP32, BF16, FP16 };

struct Call {
    int64_t rows, inputs, outputs;  // true sizes; "padded" below means to a multiple of 16
    int64_t dtype;                  // of `input` and `output`
    int64_t threads;
    const void* input;           // [rows, inputs]
    const float* input_factors;  // [inputs] or null: multiplied in before quantising
    void* output;                // [rows, outputs]
    const int8_t* weights;       // [outputs, inputs], padded
    int64_t transposed;          // if set, `weights` is [inputs, outputs]
    const float* output_scales;  // [outputs], padded, or null
    const float* bias;           // [outputs], padded, or null
    int64_t outliers;
    const int64_t* columns;  // [outliers]: the inputs that are multiplied in floating point
    const float* kept;       // [outliers, outputs padded]: their weights
    int8_t* quantised;       // [rows, inputs padded]
    float* row_scales;       // [rows]
    int32_t* sums;           // [rows, outputs padded]
};

inline int64_t padded(int64_t size, int64_t multiple = 16) {
    return (size + multiple - 1) / multiple * multiple;
}

inline __m256i load256(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
inline __m128i load128(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline void store256(void* to, __m256i value) { _mm256_storeu_si256((__m256i*)to, value); }
inline void store128(void* to, __m128i value) { _mm_storeu_si128((__m128i*)to, value); }

// Memory that starts on a cache line and only grows, so that a call meets no fresh pages.
template <class T>
class Scratch {
    std::vector<char> bytes;

  public:
    T* take(int64_t count) {
        bytes.resize(std::max(bytes.size(), count * sizeof(T) + 64));
        return (T*)padded((intptr_t)bytes.data(), 64);
    }
};
