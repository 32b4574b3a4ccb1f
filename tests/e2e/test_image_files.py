"""Files as people save them, against what Pillow makes of them."""

import io
import struct
import zlib

import pytest
from pictures import encoded, image_part, noise, refusal, saved, scores
from PIL import Image, ImageOps

PHOTO = noise(96, 64)


def exif(orientation):
    block = Image.Exif()
    block[274] = orientation
    return block


def as_pillow_sees(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def raw_png(width, height, depth, colour, lines):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(lines)) + png_chunk(b"IEND", b"")


FILES = {
    "jpeg": saved(PHOTO, "JPEG"),
    "jpeg 4:4:4, progressive": saved(PHOTO, "JPEG", subsampling=0, progressive=True),
    "jpeg, grey": saved(PHOTO.convert("L"), "JPEG"),
    "jpeg, cmyk": saved(noise(96, 64, mode="CMYK"), "JPEG"),
    "jpeg with a clip after it": saved(PHOTO, "JPEG") + b"\0\0\0\x18ftypmp42" * 50,
    **{f"jpeg turned {turn}": saved(PHOTO, "JPEG", exif=exif(turn)) for turn in range(2, 9)},
    "png turned": saved(PHOTO, exif=exif(6)),
    "png with alpha": saved(noise(96, 64, mode="RGBA")),
    "png, grey with alpha": saved(noise(96, 64, mode="LA")),
    "png with a palette": saved(PHOTO.quantize(16), transparency=3),
    "png of one bit": saved(PHOTO.convert("1")),
    "png, animated": saved(PHOTO, save_all=True, append_images=[noise(96, 64, 1)]),
    "webp": saved(PHOTO, "WEBP"),
    "webp with alpha, turned": saved(noise(96, 64, mode="RGBA"), "WEBP", lossless=True, exif=exif(8)),
    "webp, animated": saved(PHOTO, "WEBP", save_all=True, append_images=[noise(96, 64, 1)]),
    "gif, interlaced": saved(PHOTO.quantize(64), "GIF", interlace=True, transparency=2),
    "gif, animated": saved(PHOTO.quantize(64), "GIF", save_all=True, append_images=[noise(96, 64, 1)]),
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows(seeing, name):
    assert scores(seeing, image_part(FILES[name])) == scores(seeing, image_part(as_pillow_sees(FILES[name])))


def test_one_byte_shows(seeing):
    other = PHOTO.copy()
    other.putpixel((5, 5), (0, 0, 0))
    assert scores(seeing, image_part(other)) != scores(seeing, image_part(PHOTO))


def test_sixteen_bits_of_grey_keep_the_high_byte(seeing):
    grey = noise(64, 64, mode="L")
    lines = b"".join(b"\0" + b"".join(bytes([grey.getpixel((x, y)), 77]) for x in range(64)) for y in range(64))
    assert scores(seeing, image_part(raw_png(64, 64, 16, 0, lines))) == scores(seeing, image_part(grey))


@pytest.mark.parametrize(("size", "fitted"), [((30, 20), (96, 64)), ((210, 75), (224, 64)), ((1300, 700), (672, 352))])
def test_resizing_is_pillows_width_first(seeing, size, fitted):
    image = noise(*size)
    resized = image.resize((fitted[0], size[1]), Image.BICUBIC).resize(fitted, Image.BICUBIC)
    assert scores(seeing, image_part(image)) == scores(seeing, image_part(resized))


@pytest.mark.parametrize("block", [b"MM\0*\xff\xff\xff\xff", b"II*\0\x08\0\0\0\xff\xff\x12\x01", b"nonsense"])
def test_a_damaged_exif_block_is_passed_over(seeing, block):
    file = saved(PHOTO, "JPEG", exif=b"Exif\0\0" + block)
    assert scores(seeing, image_part(file)) == scores(seeing, image_part(FILES["jpeg"]))


def test_base64_as_tools_write_it(seeing):
    digits = encoded(PHOTO)
    lines = "\r\n".join(digits[at : at + 76] for at in range(0, len(digits), 76))
    for text in (lines, digits.rstrip("=").replace("+", "-").replace("/", "_")):
        assert scores(seeing, image_part(f"data:image/jpeg;base64,{text}")) == scores(seeing, image_part(PHOTO))


@pytest.mark.parametrize("name", ["jpeg", "jpeg 4:4:4, progressive", "png with alpha", "webp", "gif, interlaced"])
def test_a_file_that_is_cut_off_is_refused(seeing, name):
    file = FILES[name]
    for size in (14, len(file) // 3, len(file) - 40):
        assert "messages[0].content[1] cannot be read as an image: it is a damaged" in refusal(
            seeing, image_part(file[:size])
        )


def test_other_refusals(seeing):
    for part, reason in (
        (raw_png(60000, 60000, 8, 2, b""), "it is 60000 x 60000, and may have 1 to 250000000 pixels"),
        (noise(603, 3), "one side may be at most 200 times the other"),
        (saved(PHOTO, "TIFF"), "it is TIFF"),
        (b"\0\0\0\x18ftypheic", "it is HEIC"),
        (b"", "it is not a JPEG, PNG, WebP or GIF file"),
        ("data:image/png;base64,!!!!", "it is not base64"),
    ):
        assert reason in refusal(seeing, image_part(part))
    assert "past the 1024 images" in refusal(seeing, *[image_part(noise(1, 1))] * 1025)
    # The rows are known from the headers, before any pixel is read.
    full = image_part(raw_png(512, 512, 8, 2, b""))
    assert "prompt is too long" in refusal(seeing, *[image_part(noise(512, 512))] * 8, full)
