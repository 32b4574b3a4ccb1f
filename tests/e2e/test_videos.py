"""Videos, as files through the real ffmpeg and as lists of frames."""

import re
import subprocess

import pytest
from pictures import SEEING_TOY, encoded, noise, refusal, scores, url
from PIL import Image
from served import Server, program, user

FRAMES = [noise(96, 64, seed) for seed in range(25)]


def video_part(file):
    return {"type": "video_url", "video_url": {"url": url(file, "video/mp4")}}


def frames_part(frames, **fields):
    return {"type": "video", "video": [url(frame) for frame in frames], **fields}


def ffmpeg(*words, **options):
    subprocess.run([program("ffmpeg"), "-v", "error", "-y", *map(str, words)], check=True, **options)


def film(path, frames, rate, *codec):
    pixels = b"".join(frame.tobytes() for frame in frames)
    ffmpeg("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "96x64", "-r", rate, "-i", "-", *codec, path, input=pixels)
    return path.read_bytes()


def times(server, part):
    return re.findall(
        r"<([\d.]+) seconds><\|vision_start\|>(?:<\|video_pad\|>){6}<", server.prompt_text([user([part])])
    )


@pytest.mark.parametrize("name", ["a.mov", "a.mkv", "a.avi"])
def test_a_file_equals_the_list_of_its_chosen_frames(seeing, tmp_path, name):
    # Of seven frames at two a second all are taken, and the last is doubled.
    part = video_part(film(tmp_path / name, FRAMES[:7], 2, "-c:v", "png"))
    assert times(seeing, part) == ["0.2", "1.2", "2.2", "3.0"]
    assert scores(seeing, part) == scores(seeing, frames_part(FRAMES[:7]))
    assert scores(seeing, part) != scores(seeing, frames_part(FRAMES[1:8]))


def test_frames_are_chosen_evenly(seeing, tmp_path):
    part = video_part(film(tmp_path / "a.mov", FRAMES, 10, "-c:v", "png"))
    assert scores(seeing, part) == scores(seeing, frames_part(FRAMES[::6], fps=10 / 6))
    # 2.5 and 7.5 go to the even frame.
    part = video_part(film(tmp_path / "b.mov", FRAMES[:11], 4, "-c:v", "png"))
    same = [FRAMES[index] if index in (0, 2, 5, 8, 10) else FRAMES[20] for index in range(11)]
    assert scores(seeing, part) == scores(seeing, video_part(film(tmp_path / "c.mov", same, 4, "-c:v", "png")))


def test_a_phones_film_is_upright(seeing, tmp_path):
    film(tmp_path / "a.mov", FRAMES[:4], 2, "-c:v", "png")
    file = bytearray((tmp_path / "a.mov").read_bytes())
    matrix = file.index(b"tkhd") + 44
    file[matrix : matrix + 20] = b"".join(value.to_bytes(4, "big", signed=True) for value in (0, 65536, 0, -65536, 0))
    turned = [frame.transpose(Image.ROTATE_270) for frame in FRAMES[:4]]
    assert scores(seeing, video_part(bytes(file))) == scores(seeing, frames_part(turned))


def test_usual_codecs_and_files_that_are_cut_off(seeing, tmp_path):
    for name, *codec in (("a.mp4",), ("b.mp4", "-movflags", "faststart"), ("a.webm",)):
        file = film(tmp_path / name, FRAMES * 4, 25, "-pix_fmt", "yuv420p", *codec)
        assert times(seeing, video_part(file)) == ["0.3", "1.4", "2.6", "3.7"]
        assert "content[1] cannot be read as a video: it is damaged" in refusal(
            seeing, video_part(file[: len(file) // 2])
        )


def test_lists_of_frames(seeing):
    joined = {"type": "video_url", "video_url": {"url": "data:video/jpeg;base64," + ",".join(map(encoded, FRAMES[:3]))}}
    assert scores(seeing, joined) == scores(seeing, frames_part(FRAMES[:3]))
    assert "2 to 768" in refusal(seeing, frames_part(FRAMES[:1]))
    assert "at frame 1, it is not a JPEG" in refusal(seeing, frames_part([FRAMES[0], b"text"]))


def test_ffmpeg_opens_no_file_that_a_playlist_names(seeing, tmp_path):
    film(tmp_path / "a.ts", FRAMES, 25)
    for text in (
        f"ffconcat version 1.0\nfile 'file:{tmp_path}/a.ts'\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{tmp_path}/a.ts\n#EXT-X-ENDLIST\n",
    ):
        assert "no video that ffmpeg may read" in refusal(seeing, video_part(text.encode()))


def test_without_ffmpeg(tmp_path):
    with Server(model=SEEING_TOY, PATH=str(tmp_path)) as server:
        assert "install the package ffmpeg" in refusal(server, video_part(b"any"))
        assert times(server, frames_part(FRAMES[:2])) == ["0.2"]
