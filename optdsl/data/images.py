"""Images as floats from 0 to 1: (rows, columns) if grey, and (rows, columns, 3) in colour."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from optdsl.data.contents import require
from optdsl.data.writing import write_atomically
from optdsl.errors import DataError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


def read_image(stream: BinaryIO, source: str) -> np.ndarray:
    purpose = f"reading {source}"
    pillow, operations = require("PIL.Image", "images", purpose), require("PIL.ImageOps", "images", purpose)
    try:
        image = pillow.open(stream, formats=["PNG", "JPEG", "TIFF"])
    except pillow.UnidentifiedImageError:
        raise DataError(f"{source} is not a PNG, JPEG or TIFF image", "save it as one of those") from None
    if image.format == "TIFF" and image.n_frames > 1:
        raise DataError(f"{source} holds {image.n_frames} images", "save one a file, or the stack as .npy")
    image = operations.exif_transpose(image)
    if image.mode == "F":
        return np.asarray(image, dtype=float)
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        return pixels / np.iinfo(pixels.dtype).max
    is_grey = image.mode in ("1", "L", "LA")
    pixels = np.asarray(image.convert("L" if is_grey else "RGBA" if image.mode == "P" else "RGB"))
    if image.mode == "P":
        pixels = pixels[..., 0] if (pixels[..., 1:3] == pixels[..., :1]).all() else pixels[..., :3]
    return pixels / 255


def write_image(path: str | os.PathLike[str], array: ArrayLike) -> None:
    """Save with 8 bits a channel, clipping values to the range 0 to 1."""
    pixels = np.asarray(array)
    if Path(path).suffix.lower() not in IMAGE_SUFFIXES:
        raise DataError(f"{path} does not name an image", f"end it in one of {', '.join(IMAGE_SUFFIXES)}")
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise DataError(
            f"an array of shape {pixels.shape} is not an image",
            "give it the shape (rows, columns) or (rows, columns, 3), or save it as .npz",
        )
    if pixels.dtype.kind not in "biuf" or np.isnan(pixels).any():
        raise DataError("an image's values must be real numbers, with no NaN", "save the array as .npz")
    levels = np.rint(255.0 * np.clip(pixels, 0, 1)).astype(np.uint8)
    image = require("PIL.Image", "images", f"writing {path}").fromarray(
        levels[..., 0] if pixels.shape[2:] == (1,) else levels
    )
    with write_atomically(path) as draft:
        image.save(draft, quality=95)
