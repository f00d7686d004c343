import numpy as np
import pytest
import simplejpeg

from loadbench.backend import EncodedImage, LoadbenchError
from pictures import bad_images, encode, textured


def test_a_shortened_jpeg_decodes_to_the_top_of_the_whole():
    data = encode(textured(size=(96, 64)), subsampling=0)
    top = simplejpeg.decode_jpeg(EncodedImage(data).top_rows(24), strict=False)
    assert np.array_equal(top, simplejpeg.decode_jpeg(data)[:24])


@pytest.mark.parametrize(("kind", "rows"), [("PNG", 8), ("JPEG", 0), ("JPEG", 65)])
def test_only_a_plain_jpeg_is_shortened_and_only_to_rows_that_it_has(kind, rows):
    image = EncodedImage(encode(textured(size=(96, 64)), kind))
    with pytest.raises(ValueError, match="not a plain JPEG of at least"):
        image.top_rows(rows)


@pytest.mark.parametrize("name", bad_images())
def test_a_bad_image_is_named_with_its_cause(name):
    data, cause = bad_images()[name]
    with pytest.raises(LoadbenchError, match=rf"cat\.jpg is {cause}.* Mend or remove it"):
        EncodedImage(data, "cat.jpg").decode()
