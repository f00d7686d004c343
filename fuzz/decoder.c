/* libFuzzer's entry to turbo's C code. An input is a few bytes of settings, and then a JPEG. */
#include <stdlib.h>
#include <string.h>

#include "crop.h"

/* targets.py puts SETTINGS_BYTES before each of its seeds. */
enum { SIZE_BYTE, MARGIN_BYTE, FLAGS_BYTE, FIRST_DRAW_BYTE, SETTINGS_BYTES = FIRST_DRAW_BYTE + DRAWS };
enum { TRAINING = 1, MAY_SCALE = 2 };
enum { MAX_SIZE = 48 };
/* Larger images are allowed, but take the fuzzer's time and reach no further code. */
enum { MAX_PIXELS = 1 << 18 };

static bool states_a_large_frame(const uint8_t *data, size_t length) {
    for (size_t at = 0; at + 9 <= length; at++) {
        bool is_frame = data[at] == 0xFF && data[at + 1] >= 0xC0 && data[at + 1] <= 0xCB;
        if (!is_frame || data[at + 1] == 0xC4) continue;
        size_t height = data[at + 5] << 8 | data[at + 6];
        size_t width = data[at + 7] << 8 | data[at + 8];
        if (height * width > MAX_PIXELS) return true;
    }
    return false;
}

/* The memory starts filled with `filler`, so that two runs differ if one uses a byte not set. */
static uint8_t *load(const uint8_t *jpeg, size_t length, const Crop *crop, Output output,
                     int filler) {
    size_t bytes = 3 * (size_t)output.size * output.size;
    uint8_t *out = memset(malloc(bytes), filler, bytes);
    Scratch scratch = {0};
    bool done = load_jpeg(jpeg, length, choose_view, crop, output, &scratch, out);
    if (done) {
        memset(scratch.data, filler, scratch.capacity);
        done = load_jpeg(jpeg, length, choose_view, crop, output, &scratch, out);
    }
    free(scratch.data);
    if (done) return out;
    free(out);
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t length) {
    if (length <= SETTINGS_BYTES) return -1;
    const uint8_t *jpeg = input + SETTINGS_BYTES;
    length -= SETTINGS_BYTES;
    if (states_a_large_frame(jpeg, length)) return -1;

    double draws[DRAWS];
    for (int i = 0; i < DRAWS; i++) draws[i] = input[FIRST_DRAW_BYTE + i] / 255.0;
    int size = 1 + input[SIZE_BYTE] % MAX_SIZE;
    Crop crop = {.size = size, .short_side = size + input[MARGIN_BYTE] % MAX_SIZE};
    Output output = {.size = size};
    if (input[FLAGS_BYTE] & TRAINING) {
        crop.draws = draws;
        output.may_scale = input[FLAGS_BYTE] & MAY_SCALE;
    }

    uint8_t *portable = load(jpeg, length, &crop, output, 0x00);
    if (!portable) return 0;
    output.simd = true;
    uint8_t *vectorised = load(jpeg, length, &crop, output, 0xFF);
    if (!vectorised || memcmp(portable, vectorised, 3 * (size_t)size * size)) abort();
    free(portable);
    free(vectorised);
    return 0;
}
