"""Screenshots for requests: lines of made-up letters on a plain ground, about 0.4 MB each at 1920 x 1080."""

import base64
import random
import struct
import zlib

from benchmarks.client import Json

LETTER_WIDTH, LINE_HEIGHT = 8, 18


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def screenshot(width: int, height: int) -> Json:
    """A part of a message, with an image that no cache can hold."""
    r = random.Random()
    shades = [bytes([shade, shade, 250]) for shade in (250, 250, 250, 250, 30, 90, 170)]
    letters = [[b"".join(r.choices(shades, k=LETTER_WIDTH)) for _ in range(LINE_HEIGHT)] for _ in range(80)]
    lines = []
    for y in range(height):
        if y % LINE_HEIGHT == 0:
            text = r.choices(letters, k=r.randint(1, width // LETTER_WIDTH))
        lines.append(b"\0" + b"".join(letter[y % LINE_HEIGHT] for letter in text).ljust(3 * width, b"\xfa"))
    header = _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    file = b"\x89PNG\r\n\x1a\n" + header + _chunk(b"IDAT", zlib.compress(b"".join(lines))) + _chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(file).decode()}}
