/* Two output rows at a time: down the columns into a buffer that stays in the first-level cache,
 * then across. The AVX2 and the portable code give the same bytes. */
#include "resize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#endif

/* Weights are fixed-point numbers with this many bits after the point. */
enum { PRECISION = 14, ONE = 1 << PRECISION, HALF = ONE / 2 };
/* The vector code makes four pixels at a time, and loads and stores 16 bytes for each. */
enum { GROUP = 4, SLACK = 16 };
enum { VECTOR_BYTES = 32 };

static double triangle(int pixel, double centre, double radius) {
    double weight = 1 - fabs(pixel + 0.5 - centre) / radius;
    return weight > 0 ? weight : 0;
}

static int clamp(int value, int low, int high) {
    if (value < low) return low;
    if (value > high) return high;
    return value;
}

/* Weigh `count` source pixels from `first` on, for one output pixel. */
static void fill_weights(int16_t *weights, int first, int count, double centre, double radius) {
    double total = 0;
    for (int k = 0; k < count; k++) total += triangle(first + k, centre, radius);
    /* Rounding the running sum makes the weights add up to exactly one. */
    double sum = 0;
    int given = 0;
    for (int k = 0; k < count; k++) {
        sum += triangle(first + k, centre, radius);
        int due = total > 0 ? (int)(sum / total * ONE + 0.5) : ONE;
        weights[k] = (int16_t)(due - given);
        given = due;
    }
}

bool filter_build(Filter *filter, Axis axis, int size) {
    double radius = axis.step > 1 ? axis.step : 1;
    size_t padded = (size_t)size + GROUP;
    int taps = (int)ceil(2 * radius);
    taps += taps % 2; /* The vector code takes weights in pairs. */
    *filter = (Filter){.size = size, .taps = taps, .low = axis.high, .high = axis.low};
    filter->first = calloc(2 * padded, sizeof(int));
    filter->weights = calloc(padded * taps, sizeof(int16_t));
    if (!filter->first || !filter->weights) return false;
    filter->count = filter->first + padded;
    for (int i = 0; i < size; i++) {
        int position = axis.reversed ? size - 1 - i : i;
        double centre = axis.start + (position + 0.5) * axis.step;
        int first = clamp((int)floor(centre - radius + 0.5), axis.low, axis.high - 1);
        int count = clamp((int)floor(centre + radius + 0.5), first + 1, axis.high) - first;
        if (count > taps) count = taps;
        fill_weights(filter->weights + (size_t)i * taps, first, count, centre, radius);
        filter->first[i] = first;
        filter->count[i] = count;
        if (first < filter->low) filter->low = first;
        if (first + count > filter->high) filter->high = first + count;
    }
    for (size_t i = size; i < padded; i++) filter->first[i] = filter->low;
    return true;
}

void filter_free(Filter *filter) {
    free(filter->first);
    free(filter->weights);
    *filter = (Filter){0};
}

/* Mix `count` source rows into one. */
static void down(const uint8_t *top, size_t stride, const int16_t *weights, int count,
                 size_t bytes, uint8_t *restrict out) {
    enum { BLOCK = 256 };
    for (size_t at = 0; at < bytes; at += BLOCK) {
        size_t width = bytes - at < BLOCK ? bytes - at : BLOCK;
        int32_t sums[BLOCK] = {0};
        for (int k = 0; k < count; k++)
            for (size_t x = 0; x < width; x++) sums[x] += weights[k] * top[k * stride + at + x];
        for (size_t x = 0; x < width; x++) out[at + x] = (uint8_t)((sums[x] + HALF) >> PRECISION);
    }
}

/* Resize two rows along their length. */
static void across(uint8_t *const lines[2], const Filter *filter, uint8_t *const outs[2]) {
    for (int line = 0; line < 2; line++) {
        for (int i = 0; i < filter->size; i++) {
            const uint8_t *pixel = lines[line] + 3 * (size_t)(filter->first[i] - filter->low);
            const int16_t *weights = filter->weights + (size_t)i * filter->taps;
            int32_t sums[3] = {HALF, HALF, HALF};
            for (int k = 0; k < filter->count[i]; k++)
                for (int c = 0; c < 3; c++) sums[c] += weights[k] * pixel[3 * k + c];
            for (int c = 0; c < 3; c++) outs[line][3 * i + c] = (uint8_t)(sums[c] >> PRECISION);
        }
    }
}

#ifdef AVX2
AVX2 static inline __m256i weight_pair(const int16_t *weights) {
    int32_t pair;
    memcpy(&pair, weights, sizeof pair);
    return _mm256_set1_epi32(pair);
}

AVX2 static inline __m256i to_bytes(const __m256i sums[4]) {
    __m256i a = _mm256_srai_epi32(sums[0], PRECISION);
    __m256i b = _mm256_srai_epi32(sums[1], PRECISION);
    __m256i c = _mm256_srai_epi32(sums[2], PRECISION);
    __m256i d = _mm256_srai_epi32(sums[3], PRECISION);
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

/* Needs VECTOR_BYTES or more. The last block overlaps the one before, to stay within a row. */
AVX2 static void down_avx2(const uint8_t *top, size_t stride, const int16_t *weights, int count,
                           size_t bytes, uint8_t *restrict out) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i half = _mm256_set1_epi32(HALF);
    for (size_t block = 0; block < bytes; block += VECTOR_BYTES) {
        size_t at = block + VECTOR_BYTES <= bytes ? block : bytes - VECTOR_BYTES;
        __m256i sums[4] = {half, half, half, half};
        for (int k = 0; k < count; k += 2) {
            const uint8_t *row = top + k * stride + at;
            __m256i a = _mm256_loadu_si256((const __m256i *)row);
            __m256i b = k + 1 < count ? _mm256_loadu_si256((const __m256i *)(row + stride)) : zero;
            __m256i pair = weight_pair(weights + k);
            __m256i halves[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
            for (int h = 0; h < 2; h++) {
                __m256i low = _mm256_madd_epi16(_mm256_unpacklo_epi8(halves[h], zero), pair);
                __m256i high = _mm256_madd_epi16(_mm256_unpackhi_epi8(halves[h], zero), pair);
                sums[2 * h] = _mm256_add_epi32(sums[2 * h], low);
                sums[2 * h + 1] = _mm256_add_epi32(sums[2 * h + 1], high);
            }
        }
        _mm256_storeu_si256((__m256i *)(out + at), to_bytes(sums));
    }
}

/* One line in each 128-bit lane. Inlined with a constant `taps`, its inner loop disappears. */
AVX2 __attribute__((always_inline)) static inline void
across_taps(uint8_t *const lines[2], const Filter *filter, uint8_t *const outs[2], int taps) {
    const __m256i first_pair = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i second_pair = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    const __m256i packed = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1));
    const uint8_t *upper = lines[0];
    const uint8_t *lower = lines[1];
    uint8_t *upper_out = outs[0];
    uint8_t *lower_out = outs[1];
    const int *first = filter->first;
    const int low = filter->low;
    const int size = filter->size;
    const int16_t *weights = filter->weights;
    for (int i = 0; i < size; i += GROUP) {
        __m256i sums[GROUP];
        for (int g = 0; g < GROUP; g++, weights += taps) {
            sums[g] = _mm256_set1_epi32(HALF);
            for (int k = 0; k < taps; k += 4) {
                size_t at = 3 * (size_t)(first[i + g] - low + k);
                __m256i four = _mm256_inserti128_si256(
                    _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)(upper + at))),
                    _mm_loadu_si128((const __m128i *)(lower + at)), 1);
                for (int p = 0; p < 4 && k + p < taps; p += 2) {
                    __m256i two = _mm256_shuffle_epi8(four, p ? second_pair : first_pair);
                    __m256i mixed = _mm256_madd_epi16(two, weight_pair(weights + k + p));
                    sums[g] = _mm256_add_epi32(sums[g], mixed);
                }
            }
        }
        __m256i bytes = _mm256_shuffle_epi8(to_bytes(sums), packed);
        _mm_storeu_si128((__m128i *)(upper_out + 3 * i), _mm256_castsi256_si128(bytes));
        _mm_storeu_si128((__m128i *)(lower_out + 3 * i), _mm256_extracti128_si256(bytes, 1));
    }
}

AVX2 static void across_avx2(uint8_t *const lines[2], const Filter *filter,
                             uint8_t *const outs[2]) {
    if (filter->taps == 2) across_taps(lines, filter, outs, 2);
    else if (filter->taps == 4) across_taps(lines, filter, outs, 4);
    else across_taps(lines, filter, outs, filter->taps);
}

bool resize_has_simd(void) { return __builtin_cpu_supports("avx2"); }
#else
#define down_avx2 down
#define across_avx2 across
bool resize_has_simd(void) { return false; }
#endif

bool resize(Pixels source, const Filter *rows, const Filter *columns, uint8_t *out, bool simd) {
    size_t bytes = 3 * (size_t)(columns->high - columns->low);
    size_t out_bytes = 3 * (size_t)columns->size;
    size_t line = bytes + 3 * (size_t)columns->taps + SLACK;
    size_t out_line = out_bytes + SLACK;
    uint8_t *buffer = calloc(2, line + out_line);
    if (!buffer) return false;
    uint8_t *const lines[2] = {buffer, buffer + line};
    uint8_t *const outs[2] = {buffer + 2 * line, buffer + 2 * line + out_line};
    const uint8_t *corner = source.data + 3 * (size_t)(columns->low - source.left);
    simd = simd && resize_has_simd();
    for (int y = 0; y < rows->size; y += 2) {
        int row_count = y + 1 < rows->size ? 2 : 1;
        for (int i = 0; i < row_count; i++) {
            const uint8_t *top = corner + (rows->first[y + i] - source.top) * source.stride;
            const int16_t *weights = rows->weights + (size_t)(y + i) * rows->taps;
            int count = rows->count[y + i];
            if (simd && bytes >= VECTOR_BYTES)
                down_avx2(top, source.stride, weights, count, bytes, lines[i]);
            else
                down(top, source.stride, weights, count, bytes, lines[i]);
        }
        if (simd) across_avx2(lines, columns, outs);
        else across(lines, columns, outs);
        for (int i = 0; i < row_count; i++) memcpy(out + (y + i) * out_bytes, outs[i], out_bytes);
    }
    free(buffer);
    return true;
}
