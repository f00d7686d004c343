#include "crop.h"

#include <math.h>

static Axis within(int start, int length, int size, bool reversed) {
    return (Axis){start, (double)length / size, start, start + length, reversed};
}

static int place(int slack, double uniform) {
    return (int)fmax(fmin(uniform * (slack + 1), slack), 0);
}

static View random_crop(int height, int width, const Crop *crop) {
    const double root = sqrt((double)height * width), *last = crop->draws + 2 * ATTEMPTS;
    bool flip = last[2] < 0.5;
    for (const double *attempt = crop->draws; attempt < last; attempt += 2) {
        double h = rint(attempt[0] * root), w = rint(attempt[1] * root);
        if (h >= 1 && h <= height && w >= 1 && w <= width)
            return (View){within(place(height - (int)h, last[0]), (int)h, crop->size, false),
                          within(place(width - (int)w, last[1]), (int)w, crop->size, flip)};
    }
    int h = (int)fmin(height, rint(width * 4.0 / 3)), w = (int)fmin(width, rint(height * 4.0 / 3));
    return (View){within((height - h) / 2, h, crop->size, false),
                  within((width - w) / 2, w, crop->size, flip)};
}

/* The middle of the axis after resizing the whole image, so the filter may read past the crop. */
static Axis centre(int length, int shorter, const Crop *crop) {
    double resized = floor((double)crop->short_side * length / shorter), step = length / resized;
    return (Axis){rint((resized - crop->size) / 2) * step, step, 0, length, false};
}

View choose_view(int height, int width, const void *context) {
    const Crop *crop = context;
    if (crop->draws) return random_crop(height, width, crop);
    int shorter = height < width ? height : width;
    return (View){centre(height, shorter, crop), centre(width, shorter, crop)};
}
