#include "decode.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>

/* Larger images go to the other decoder, which states the limit. */
static const double MAX_PIXELS = 170e6;

/* Kept in the caller's frame, so that its contents are still defined after a longjmp. */
typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
    Filter rows, columns;
    Pixels pixels;
} Decoder;

static void on_error(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg)->escape, 1); }

/* Pillow decodes through libjpeg's warnings too. */
static void on_message(j_common_ptr jpeg, int level) { (void)jpeg, (void)level; }

/* Without this, a truncated file would fail or not by where its crop happened to fall. */
static bool has_end_marker(const uint8_t *data, size_t length) {
    for (size_t at = length; at >= 2; at--)
        if (data[at - 2] == 0xFF && data[at - 1] == JPEG_EOI) return true;
    return false;
}

static Axis shrunk(Axis axis, int by) {
    return (Axis){axis.start / by, axis.step / by, axis.low / by, (axis.high + by - 1) / by,
                  axis.reversed};
}

static bool reserve(Scratch *scratch, size_t bytes) {
    if (bytes > scratch->capacity) {
        free(scratch->data);
        scratch->data = malloc(bytes);
        scratch->capacity = scratch->data ? bytes : 0;
    }
    return scratch->data;
}

static bool read_region(Decoder *decoder, Scratch *scratch) {
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    /* Chroma upsampling takes a crop's edge for the image's, so a margin keeps the pixels exact. */
    JDIMENSION margin = jpeg->max_h_samp_factor > 1 ? 3 * jpeg->max_h_samp_factor : 0;
    JDIMENSION left = decoder->columns.low, right = decoder->columns.high + margin;
    left = left > margin ? left - margin : 0;
    JDIMENSION width = (right < jpeg->output_width ? right : jpeg->output_width) - left;
    jpeg_crop_scanline(jpeg, &left, &width);
    JDIMENSION top = decoder->rows.low, bottom = decoder->rows.high;
    size_t stride = (3 * (size_t)width + 63) & ~(size_t)63;
    if (!reserve(scratch, stride * (bottom - top))) return false;
    if (top && jpeg_skip_scanlines(jpeg, top) != top) return false;
    while (jpeg->output_scanline < bottom) {
        JSAMPROW lines[16];
        JDIMENSION count = 0;
        for (; count < 16 && jpeg->output_scanline + count < bottom; count++)
            lines[count] = scratch->data + (jpeg->output_scanline + count - top) * stride;
        if (!jpeg_read_scanlines(jpeg, lines, count)) return false;
    }
    decoder->pixels = (Pixels){scratch->data, stride, (int)top, (int)left};
    return true;
}

static bool decode(Decoder *decoder, const uint8_t *data, size_t length, Chooser choose,
                   const void *context, Output output, Scratch *scratch) {
    struct jpeg_decompress_struct *jpeg = &decoder->jpeg;
    if (setjmp(decoder->escape)) return false;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, data, length);
    jpeg_read_header(jpeg, TRUE);
    if ((jpeg->num_components != 1 && jpeg->num_components != 3) ||
        (double)jpeg->image_width * jpeg->image_height > MAX_PIXELS ||
        !has_end_marker(jpeg->src->next_input_byte, jpeg->src->bytes_in_buffer))
        return false;
    View view = choose((int)jpeg->image_height, (int)jpeg->image_width, context);
    /* Only halvings have vectorised inverse transforms. */
    int by = 1;
    while (output.may_scale && by < 8 && view.rows.step >= 2 * by && view.columns.step >= 2 * by)
        by *= 2;
    jpeg->scale_num = 1;
    jpeg->scale_denom = by;
    jpeg->out_color_space = JCS_RGB;
    jpeg_start_decompress(jpeg);
    return filter_build(&decoder->rows, shrunk(view.rows, by), output.size) &&
           filter_build(&decoder->columns, shrunk(view.columns, by), output.size) &&
           read_region(decoder, scratch);
}

bool load_jpeg(const uint8_t *data, size_t length, Chooser choose, const void *context,
               Output output, Scratch *scratch, uint8_t *out) {
    Decoder decoder = {0};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = on_error;
    decoder.errors.emit_message = on_message;
    bool done = decode(&decoder, data, length, choose, context, output, scratch) &&
                resize(decoder.pixels, &decoder.rows, &decoder.columns, out, output.simd);
    jpeg_destroy_decompress(&decoder.jpeg);
    filter_free(&decoder.rows);
    filter_free(&decoder.columns);
    return done;
}

bool load_pixels(Pixels pixels, View view, Output output, uint8_t *out) {
    Filter rows = {0}, columns = {0};
    bool done = filter_build(&rows, view.rows, output.size) &&
                filter_build(&columns, view.columns, output.size) &&
                resize(pixels, &rows, &columns, out, output.simd);
    filter_free(&rows);
    filter_free(&columns);
    return done;
}
