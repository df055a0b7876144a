import struct

import pytest

from olane import File

WEBP = b"RIFF\0\0\0\0WEBP"
HEADERS = {
    "png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 7, 9001),
    "gif": b"GIF89a" + struct.pack("<HH", 9001, 7),
    "jpeg": b"\xff\xd8\xff\xfe\0\4hi\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", 9001, 7),
    "lossy webp": WEBP + b"VP8 " + bytes(10) + struct.pack("<HH", 7, 9001),
    "lossless webp": WEBP + b"VP8L\0\0\0\0\x2f" + struct.pack("<I", 9000 << 14 | 6),
    "extended webp": WEBP + b"VP8X" + bytes(8) + b"\6\0\0" + (9000).to_bytes(3, "little"),
}


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_the_long_side_is_read_from_a_header_unless_that_is_cut_short(header):
    assert File(header).attachment.long_side == 9001
    assert File(header[:-1]).attachment.long_side == 0
