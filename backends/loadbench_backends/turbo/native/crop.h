/* torchvision's two crops. crops.py does the same for the path without this extension. */
#ifndef TURBO_CROP_H
#define TURBO_CROP_H

#include "decode.h"

enum { ATTEMPTS = 10, DRAWS = 2 * ATTEMPTS + 3 };

typedef struct {
    /* For training: each attempt's height and width over the root of the image's area, then three
     * uniform numbers for the top, the left and the flip. NULL for evaluation. */
    const double *draws;
    int size, short_side;
} Crop;

/* A Chooser, whose context is a Crop. */
View choose_view(int height, int width, const void *crop);

#endif
