"""The size of an image in pixels, read from its header."""

import struct

_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MOST_JPEG_SEGMENTS = 10_000


def long_side(media_type: str, data: bytes) -> int:
    """The larger of width and height, or 0 if that is not known."""
    try:
        match media_type:
            case "image/png" if data[12:16] == b"IHDR":
                return int(max(struct.unpack_from(">II", data, 16)))
            case "image/gif":
                return int(max(struct.unpack_from("<HH", data, 6)))
            case "image/webp":
                return _of_webp(data)
            case "image/jpeg":
                return _of_jpeg(data)
    except struct.error:  # it is cut short
        pass
    return 0


def _of_webp(data: bytes) -> int:
    match data[12:16]:
        case b"VP8 ":
            return int(max(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26)))
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return int(max(bits & 0x3FFF, bits >> 14 & 0x3FFF)) + 1
        case b"VP8X":
            sides = struct.unpack_from("3s3s", data, 24)
            return max(int.from_bytes(side, "little") for side in sides) + 1
    return 0


def _of_jpeg(data: bytes) -> int:
    position = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        start, marker, length = struct.unpack_from(">BBH", data, position)
        if start != 0xFF:
            break
        if marker in _JPEG_FRAMES:
            return int(max(struct.unpack_from(">HH", data, position + 5)))
        is_padding = marker == 0xFF
        position += 1 if is_padding else 2 + length
    return 0
