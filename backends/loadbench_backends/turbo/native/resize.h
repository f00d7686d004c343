/* Pillow's antialiased bilinear resize, on packed RGB. */
#ifndef TURBO_RESIZE_H
#define TURBO_RESIZE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Where the output lies along one axis of the source, in source pixels. */
typedef struct {
    double start, step; /* The first output pixel's edge, and each one's extent. */
    int low, high;      /* The filter reads only within [low, high). */
    bool reversed;
} Axis;

/* An axis as weights: output pixel i mixes `taps` source pixels from first[i] on. */
typedef struct {
    int size, taps;
    int low, high; /* The source pixels that have any weight. */
    int *first, *count;
    int16_t *weights;
} Filter;

/* Part of an image. `data` points at the pixel (top, left). */
typedef struct {
    const uint8_t *data;
    size_t stride;
    int top, left;
} Pixels;

bool filter_build(Filter *filter, Axis axis, int size);
void filter_free(Filter *filter);
bool resize_has_simd(void);

/* Writes rows->size × columns->size pixels. False if memory ran out. */
bool resize(Pixels source, const Filter *rows, const Filter *columns, uint8_t *out, bool simd);

#endif
