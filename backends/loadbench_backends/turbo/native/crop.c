#include "crop.h"

#include <math.h>

/* Stretch `length` source pixels from `start` over the output, and read none outside them. */
static Axis cropped_axis(int start, int length, int size, bool reversed) {
    return (Axis){.start = start,
                  .step = (double)length / size,
                  .low = start,
                  .high = start + length,
                  .reversed = reversed};
}

/* Turn a uniform number into a whole one from 0 to `slack`. */
static int random_offset(int slack, double uniform) {
    return (int)fmax(fmin(uniform * (slack + 1), slack), 0);
}

static View random_crop(int height, int width, const Crop *crop) {
    const double *draws = crop->draws;
    const double root_area = sqrt((double)height * width);
    const bool flip = draws[FLIP_DRAW] < 0.5;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        double crop_height = rint(draws[2 * attempt] * root_area);
        double crop_width = rint(draws[2 * attempt + 1] * root_area);
        if (crop_height >= 1 && crop_height <= height && crop_width >= 1 && crop_width <= width) {
            int top = random_offset(height - (int)crop_height, draws[TOP_DRAW]);
            int left = random_offset(width - (int)crop_width, draws[LEFT_DRAW]);
            return (View){cropped_axis(top, (int)crop_height, crop->size, false),
                          cropped_axis(left, (int)crop_width, crop->size, flip)};
        }
    }
    /* No attempt fits, so take the largest central crop of an allowed ratio. */
    int crop_height = (int)fmin(height, rint(width / MIN_RATIO));
    int crop_width = (int)fmin(width, rint(height * MAX_RATIO));
    return (View){cropped_axis((height - crop_height) / 2, crop_height, crop->size, false),
                  cropped_axis((width - crop_width) / 2, crop_width, crop->size, flip)};
}

/* The middle of the axis after resizing the whole image, so the filter may read past the crop. */
static Axis central_axis(int length, int shorter, const Crop *crop) {
    double resized = floor((double)crop->short_side * length / shorter);
    double step = length / resized;
    double start = rint((resized - crop->size) / 2) * step;
    return (Axis){.start = start, .step = step, .low = 0, .high = length, .reversed = false};
}

View choose_view(int height, int width, const void *context) {
    const Crop *crop = context;
    if (crop->draws) return random_crop(height, width, crop);
    int shorter = height < width ? height : width;
    return (View){central_axis(height, shorter, crop), central_axis(width, shorter, crop)};
}
