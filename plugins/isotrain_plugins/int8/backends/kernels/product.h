// Exact int8 products with AVX2.
//
// vpmaddubsw multiplies unsigned by signed bytes and adds neighbours into an int16, which
// saturates. Here the weights, plus 128, are the unsigned side, so a pair of inputs a, b is safe if
// |a + b| <= 128: the result is then within 255 * 128. The few groups of four inputs that hold an
// unsafe pair are split in two, and the second half ("spill") is multiplied in a step of its own.
#pragma once
#include "call.h"

constexpr int TILE_ROWS = 4;

struct Spill {
    int32_t offset;  // of the group within its row
    int32_t inputs;  // four of them, two being zero
};

// A row of inputs that is safe for vpmaddubsw.
struct SafeRow {
    std::vector<Spill> spills;
    int32_t start;  // where its sums start, to cancel the 128 added to the weights
};

inline void make_safe(int8_t* inputs, int64_t depth, SafeRow& row) {
    row.spills.clear();
    __m128i total = _mm_setzero_si128();
    for (int64_t k = 0; k < depth; k += 16) {
        __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), load128(inputs + k));
        total = _mm_add_epi32(total, _mm_madd_epi16(pairs, _mm_set1_epi16(1)));
        int unsafe = _mm_movemask_epi8(_mm_cmpgt_epi16(_mm_abs_epi16(pairs), _mm_set1_epi16(128)));
        while (unsafe) {
            const int group = __builtin_ctz(unsafe) & ~3;
            unsafe &= ~(15 << group);
            int32_t four;
            std::memcpy(&four, inputs + k + group, 4);
            row.spills.push_back({int32_t(k + group), four & ~0x00ff00ff});
            inputs[k + group + 1] = inputs[k + group + 3] = 0;
        }
    }
    total = _mm_hadd_epi32(total, total);
    row.start = uint32_t(_mm_cvtsi128_si32(_mm_hadd_epi32(total, total))) * uint32_t(-128);
}

// A panel holds 16 outputs' weights, plus 128, as [depth / 4][16][4].
inline __m256i to_unsigned(__m256i weights) {
    return _mm256_xor_si256(weights, _mm256_set1_epi8(-128));
}

// From [outputs, depth].
inline void pack_rows(const int8_t* weights, int64_t depth, int64_t outputs, uint8_t* panels) {
    for (int64_t n = 0; n < outputs; n += 8) {
        uint8_t* half = panels + n / 16 * 16 * depth + n % 16 * 4;
        for (int64_t k = 0; k < depth; k += 16) {
            __m256i v[4];
            for (int i = 0; i < 4; i++) {
                const int8_t* from = weights + (n + i) * depth + k;
                v[i] = to_unsigned(_mm256_set_m128i(load128(from + 4 * depth), load128(from)));
            }
            // The next eight rows follow these in memory; fetch them at the pace of this loop.
            _mm_prefetch(weights + (n + 8) * depth + 8 * k, _MM_HINT_T1);
            _mm_prefetch(weights + (n + 8) * depth + 8 * k + 64, _MM_HINT_T1);
            __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
            __m256i c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
            store256(half + 16 * k, _mm256_unpacklo_epi64(a, b));
            store256(half + 16 * k + 64, _mm256_unpackhi_epi64(a, b));
            store256(half + 16 * k + 128, _mm256_unpacklo_epi64(c, d));
            store256(half + 16 * k + 192, _mm256_unpackhi_epi64(c, d));
        }
    }
}

// From [depth, stride], of which the first `outputs` columns are wanted.
inline void pack_columns(const int8_t* weights, int64_t stride, int64_t depth, int64_t outputs,
                         uint8_t* panels) {
    for (int64_t k = 0; k < depth; k += 4)
        for (int64_t n = 0; n < outputs; n += 16) {
            const int8_t* from = weights + k * stride + n;
            __m128i v[4];
            for (int i = 0; i < 4; i++) {
                v[i] = load128(from + i * stride);
                if (n % 64 == 0) _mm_prefetch(from + (i + 16) * stride, _MM_HINT_T1);
            }
            __m128i a = _mm_unpacklo_epi8(v[0], v[1]), b = _mm_unpacklo_epi8(v[2], v[3]);
            __m128i c = _mm_unpackhi_epi8(v[0], v[1]), d = _mm_unpackhi_epi8(v[2], v[3]);
            uint8_t* to = panels + n * depth + 16 * k;
            __m256i low = _mm256_set_m128i(_mm_unpackhi_epi16(a, b), _mm_unpacklo_epi16(a, b));
            __m256i high = _mm256_set_m128i(_mm_unpackhi_epi16(c, d), _mm_unpacklo_epi16(c, d));
            store256(to, to_unsigned(low));
            store256(to + 32, to_unsigned(high));
        }
}

// Four inputs by 16 outputs. In assembly, because compilers reorder the intrinsics of an unrolled
// loop until the sums no longer fit the registers.
inline void step(__m256i (&sums)[2], const void* inputs, __m256i low, __m256i high, __m256i ones) {
    __m256i a, b;
    asm("vpbroadcastd %[inputs], %[b]\n\t"
        "vpmaddubsw %[b], %[low], %[a]\n\t"
        "vpmaddubsw %[b], %[high], %[b]\n\t"
        "vpmaddwd %[ones], %[a], %[a]\n\t"
        "vpmaddwd %[ones], %[b], %[b]\n\t"
        "vpaddd %[a], %[first], %[first]\n\t"
        "vpaddd %[b], %[second], %[second]"
        : [first] "+x"(sums[0]), [second] "+x"(sums[1]), [a] "=&x"(a), [b] "=&x"(b)
        : [inputs] "m"(*(const char(*)[4])inputs), [low] "x"(low), [high] "x"(high),
          [ones] "x"(ones));
}

// TILE_ROWS rows by one panel, over the whole depth. Sums may wrap on the way, and end exact.
inline void multiply_tile(const int8_t* inputs, int64_t stride, const SafeRow* rows,
                          const uint8_t* panel, int64_t depth, int32_t* to, int64_t to_stride) {
    const __m256i ones = _mm256_set1_epi16(1);
    __m256i sums[TILE_ROWS][2];
    for (int r = 0; r < TILE_ROWS; r++) sums[r][0] = sums[r][1] = _mm256_set1_epi32(rows[r].start);
    for (int64_t start = 0; start < depth; start += 16)
#pragma GCC unroll 4
        for (int64_t group = 0; group < 16; group += 4) {
            const int64_t k = start + group;
            const __m256i low = load256(panel + 16 * k), high = load256(panel + 16 * k + 32);
#pragma GCC unroll 4
            for (int r = 0; r < TILE_ROWS; r++)
                step(sums[r], inputs + r * stride + k, low, high, ones);
        }
#pragma GCC unroll 4
    for (int r = 0; r < TILE_ROWS; r++) {
        for (const Spill& spill : rows[r].spills) {
            const uint8_t* weights = panel + 16 * spill.offset;
            step(sums[r], &spill.inputs, load256(weights), load256(weights + 32), ones);
        }
        store256(to + r * to_stride, sums[r][0]);
        store256(to + r * to_stride + 8, sums[r][1]);
    }
}

// One row by four rows of [outputs, depth] where they lie. Decoding waits for memory, not for
// arithmetic, so this packs nothing and widens to int16, where nothing saturates.
inline void multiply_row(const int8_t* inputs, const int8_t* weights, int64_t depth, int32_t* to) {
    __m256i sums[4] = {};
    for (int64_t k = 0; k < depth; k += 16) {
        const __m256i x = _mm256_cvtepi8_epi16(load128(inputs + k));
        _mm_prefetch(weights + 4 * depth + 4 * k, _MM_HINT_T0);
        for (int n = 0; n < 4; n++) {
            const __m256i w = _mm256_cvtepi8_epi16(load128(weights + n * depth + k));
            sums[n] = _mm256_add_epi32(sums[n], _mm256_madd_epi16(x, w));
        }
    }
    const __m256i halves =
        _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
    store128(to, _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}
