#include "output.h"

#include <string.h>

#include "numbers.h"

static void write_plane(const uint8_t *restrict plane, size_t area, const float *restrict values,
                        float *restrict out) {
#pragma GCC unroll 8
    for (size_t i = 0; i < area; i++) out[i] = values[plane[i]];
}

static void write_packed(const uint8_t *restrict planes, size_t area, float values[3][256],
                         float *restrict out) {
    for (size_t i = 0; i < area; i++)
        for (int c = 0; c < 3; c++) out[3 * i + c] = values[c][planes[c * area + i]];
}

static bool is_planar(Output output) { return output.channels_first || output.channels == 1; }

/* One lookup does the last point operations and the normalisation. */
static void write_floats(const Canvas *canvas, Output output) {
    const size_t area = area_of(canvas);
    float *out = output.data;
    float values[3][256];
    for (int c = 0; c < 3; c++)
        for (int level = 0; level < 256; level++)
            values[c][level] = output.levels[256 * c + canvas->table[c][level]];
    if (!is_planar(output)) {
        write_packed(plane_of(canvas, 0), area, values, out);
        return;
    }
    for (int c = 0; c < output.channels; c++)
        write_plane(plane_of(canvas, c), area, values[c], out + c * area);
}

void write_output(Canvas *canvas, Output output) {
    if (output.levels) {
        write_floats(canvas, output);
        return;
    }
    apply_table(canvas);
    const size_t bytes = output.channels * area_of(canvas);
    if (is_planar(output)) memcpy(output.data, plane_of(canvas, 0), bytes);
    else pack_pixels(canvas, output.data);
}

/* Marsaglia's polar method, which makes two normal numbers at a time. */
typedef struct {
    uint64_t state;
    bool has_second;
    double second;
} Noise;

static double next_normal(Noise *noise) {
    noise->has_second = !noise->has_second;
    if (!noise->has_second) return noise->second;
    double x, y, squared;
    do {
        x = 2 * next_uniform(&noise->state) - 1;
        y = 2 * next_uniform(&noise->state) - 1;
        squared = x * x + y * y;
    } while (squared >= 1 || squared < 1e-15);
    const double scale = sqrt(-2 * logarithm(squared) / squared);
    noise->second = y * scale;
    return x * scale;
}

static void set_value(Output output, int channel, size_t y, size_t x, double value) {
    size_t at = (y * output.width + x) * output.channels + channel;
    if (output.channels_first) at = ((size_t)channel * output.height + y) * output.width + x;
    if (output.levels) ((float *)output.data)[at] = (float)value;
    else ((uint8_t *)output.data)[at] = to_level((float)value);
}

void erase(Output output, const Step *step) {
    const double *arguments = step->arguments;
    const int top = (int)arguments[0];
    const int left = (int)arguments[1];
    const int bottom = smaller(top + (int)arguments[2], output.height);
    const int right = smaller(left + (int)arguments[3], output.width);
    const bool noisy = op_of(step) == ERASE_WITH_NOISE;
    Noise noise = {0};
    if (noisy) noise.state = (uint64_t)arguments[4];
    for (int c = 0; c < output.channels; c++)
        for (int y = top; y < bottom; y++)
            for (int x = left; x < right; x++)
                set_value(output, c, y, x, noisy ? next_normal(&noise) : arguments[4 + c]);
}
