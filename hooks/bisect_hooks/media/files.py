"""Reads an image or a sound as people save it, within stated limits."""

from __future__ import annotations

import hashlib
import importlib
import io
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from bisect_hooks.core.errors import Refusal
from bisect_hooks.core.types import Media

MAX_BYTES = 128 << 20
MAX_PIXELS = 64_000_000
MAX_SECONDS = 600
MAX_SAMPLES = 64_000_000  # of all channels: ten minutes in stereo at 48 kHz
MAX_RATE = 384_000
# Pillow's other readers are rarely wanted, and one of them starts Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():  # a device or a pipe would hang the command
            raise Refusal(
                f"{path} {'is not a plain file' if path.exists() else 'does not exist'}. Check the path."
            )
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is over the limit of {MAX_BYTES >> 20} MB for an image or a sound.")
        return path.read_bytes()
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def bytes_of(media: Media) -> bytes:
    data = read_bytes(Path(media.path))
    if digest_of(data) != media.digest:
        raise Refusal(f"{media.path} has changed since it was first read. Put it back, or start again.")
    return data


def decode_image(data: bytes, name: str) -> Any:
    """A Pillow image in RGB, upright, with white behind what is transparent."""
    pillow, operations = _need("PIL.Image", "pillow"), _need("PIL.ImageOps", "pillow")
    too_large = Refusal(f"{name} is over the limit of {MAX_PIXELS // 10**6} million pixels. Scale it down.")
    pillow.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of its size, which has our own limit, and of odd metadata
            image = pillow.open(io.BytesIO(data), formats=[f for f in _IMAGE_FORMATS if f in pillow.OPEN])
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image = operations.exif_transpose(image)
            if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
                image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except pillow.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise Refusal(f"{name} is broken, or is no image. Save it as JPEG, PNG or WebP.") from None


def decode_sound(data: bytes, name: str) -> tuple[np.ndarray, int]:
    """The samples, with the channels mixed into one, and their rate."""
    soundfile = _need("soundfile", "soundfile")
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            rate, frames = file.samplerate, file.frames
            if frames > MAX_SECONDS * rate or frames * file.channels > MAX_SAMPLES or rate > MAX_RATE:
                raise Refusal(
                    f"{name} is over the limit of {MAX_SECONDS // 60} minutes, {MAX_SAMPLES // 10**6} million "
                    f"samples or {MAX_RATE // 1000} kHz. Cut it."
                )
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
    except RuntimeError:
        raise Refusal(f"{name} is broken, or is no sound. Save it as WAV, FLAC or MP3.") from None
    if not samples.size or not np.isfinite(samples).all():
        raise Refusal(f"{name} has no samples, or some that are not numbers. Save it again.")
    return samples, rate


def image_of(media: Media) -> Any:
    return decode_image(bytes_of(media), media.path)


def sound_of(media: Media, rate: int) -> np.ndarray:
    samples, own = decode_sound(bytes_of(media), media.path)
    if own == rate:
        return samples
    common = math.gcd(own, rate)
    signal = _need("scipy.signal", "scipy")
    return signal.resample_poly(samples, rate // common, own // common).astype(np.float32)


def _need(module: str, requirement: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refusal(
            f"Images and sounds need a library that {sys.executable} lacks. Run `pip install {requirement}` there."
        ) from None
