"""Writes images of more than 8 bits, which Pillow cannot in colour."""

import io

import imagecodecs
import numpy as np
import tifffile


def in_bits(pixels, bits):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def tiff(values, **options):
    options = {"photometric": "rgb" if values.ndim == 3 else "minisblack"} | options
    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def png(values):
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
