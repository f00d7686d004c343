/* Decode only the part of a JPEG that a crop needs. */
#ifndef TURBO_DECODE_H
#define TURBO_DECODE_H

#include "resize.h"

/* The part of an image that becomes the output. */
typedef struct {
    Axis rows, columns;
} View;

/* Memory that one thread reuses from image to image. */
typedef struct {
    uint8_t *data;
    size_t capacity;
} Scratch;

typedef struct {
    int size;
    bool may_scale; /* Whether to shrink in the inverse DCT, where the view stays large enough. */
    bool simd;
} Output;

/* Chooses the view once the image's size is known. */
typedef View (*Chooser)(int height, int width, const void *context);

/* False for anything but a whole RGB or greyscale JPEG; the caller then tries another decoder. */
bool load_jpeg(const uint8_t *data, size_t length, Chooser choose, const void *context,
               Output output, Scratch *scratch, uint8_t *out);
bool load_pixels(Pixels pixels, View view, Output output, uint8_t *out);

#endif
