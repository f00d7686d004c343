/* libFuzzer's entry to turbo's decoder and resize. An input is a few settings, and then a JPEG. */
#include <stdlib.h>
#include <string.h>

#include "crop.h"
#include "large_frames.h"
#include "resize.h"
#include "simd.h"

/* targets.py puts SETTINGS_BYTES before each of its seeds. */
enum { SIZE_BYTE, MARGIN_BYTE, FLAGS_BYTE, FIRST_DRAW_BYTE };
enum { SETTINGS_BYTES = FIRST_DRAW_BYTE + DRAWS };
enum { TRAINING = 1, MAY_SHRINK = 2 };
enum { MAX_SIZE = 48 };

static bool load_into(uint8_t *out, Image image, Crop crop, Scratch *decoded, Scratch *resizing,
                      bool simd) {
    Pixels source;
    return decode_region(image, choose_crop, &crop, decoded, &source) &&
           resize(source, crop.frame, out, resizing, simd);
}

static void fill(Scratch scratch, int filler) {
    if (scratch.data) memset(scratch.data, filler, scratch.capacity);
}

/* Loads the image again once all memory holds `filler`, so that two calls differ if either uses a
 * byte that was never set. Returns NULL if the image is refused. */
static uint8_t *load(Image image, Crop crop, bool simd, int filler) {
    size_t bytes = 3 * (size_t)crop.size * crop.size;
    uint8_t *out = malloc(bytes);
    Scratch decoded = {0};
    Scratch resizing = {0};
    bool done = load_into(out, image, crop, &decoded, &resizing, simd);
    memset(out, filler, bytes);
    fill(decoded, filler);
    fill(resizing, filler);
    done = done && load_into(out, image, crop, &decoded, &resizing, simd);
    free(decoded.data);
    free(resizing.data);
    if (done) return out;
    free(out);
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t length) {
    if (length <= SETTINGS_BYTES) return -1;
    Image image = {.data = input + SETTINGS_BYTES, .length = length - SETTINGS_BYTES};
    if (states_a_large_frame(image.data, image.length)) return -1;

    double draws[DRAWS];
    for (int i = 0; i < DRAWS; i++) draws[i] = input[FIRST_DRAW_BYTE + i] / 255.0;
    int size = 1 + input[SIZE_BYTE] % MAX_SIZE;
    Crop crop = {.size = size, .short_side = size + input[MARGIN_BYTE] % MAX_SIZE};
    if (input[FLAGS_BYTE] & TRAINING) {
        crop.draws = draws;
        crop.may_shrink = input[FLAGS_BYTE] & MAY_SHRINK;
    }

    uint8_t *portable = load(image, crop, false, 0x00);
    if (!portable) return 0;
    uint8_t *vectorised = load(image, crop, has_avx2(), 0xFF);
    if (!vectorised || memcmp(portable, vectorised, 3 * (size_t)size * size)) abort();
    free(portable);
    free(vectorised);
    return 0;
}
