"""Tells what kind of file some bytes are, and whether a video's container is whole.

FFmpeg takes a cut for the end of the video, so the sizes that the container declares are checked against the file.
PyAV's `is_corrupt` and the declared duration cannot replace that. Live WebM, fragmented MP4, Ogg and MPEG streams have
only the duration of what is left, and whole files with sound or a varying frame rate can fall short of theirs.
"""

import io
from collections.abc import Callable
from typing import IO

SNIFFED_BYTES = 1024  # a PDF's header may stand anywhere in these
HEIF_SEQUENCE_BRANDS = (b"msf1", b"hevc", b"hevx")
HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1", *HEIF_SEQUENCE_BRANDS)
# FFmpeg is told the container. Left to guess, it would follow a playlist to other files and hosts.
VIDEO_SIGNATURES = {
    b"\x1a\x45\xdf\xa3": "matroska",
    b"\x00\x00\x01\xba": "mpeg",
    b"\x30\x26\xb2\x75": "asf",
    b"FLV\x01": "flv",
    b"OggS": "ogg",
}
HEADER_BYTES = 282  # the longest of a unit, which is that of an Ogg page
MATROSKA_SEGMENT, MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
ASF_HEADER, ASF_DATA = b"\x30\x26\xb2\x75", b"\x36\x26\xb2\x75"
PROGRAM_STREAM_END = b"\0\0\1\xb9"
TRANSPORT_PACKETS_READ = 4096


def kind_of(start: bytes) -> str:
    """From a file's first bytes: `pdf`, `tiff`, FFmpeg's name for a video's container, or else `image`."""
    if start[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        return "tiff"
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        is_image = start[8:12] in (*HEIF_BRANDS, b"avif", b"avis") and start[8:12] not in HEIF_SEQUENCE_BRANDS
        return "image" if is_image else "mov"
    if start[:4] == b"RIFF":
        return "avi" if start[8:12] == b"AVI " else "image"
    if start[:4] in VIDEO_SIGNATURES:
        return VIDEO_SIGNATURES[start[:4]]
    if start.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"BM")):
        return "image"
    if start[0:752:188] == b"GGGG" or start[4:772:192] == b"GGGG":  # every packet starts with that byte
        return "mpegts"
    return "pdf" if b"%PDF-" in start else "image"


def is_whole(file: IO[bytes], container: str) -> bool:
    """Whether each unit (a box, chunk, packet or page) starts where the one before it ends, and ends in the file."""
    size = file.seek(0, io.SEEK_END)
    if container == "mpegts":
        return _is_whole_transport_stream(file, size)
    at, end, was_last = 0, size, False
    while at < end <= size:
        file.seek(at)
        header = file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
        length = _UNIT_LENGTHS[container](header)
        if length is None:  # cameras append data of their own, so a file may go on once it has said where it ends
            return container in ("mov", "avi", "asf") or was_last
        if header.startswith(MATROSKA_SEGMENT) and (body := _matroska_element(header)[1]):
            end = at + length + body
        if header.startswith(b"RIFF") and not _is_whole_avi_list(file, at, length):
            return False
        if header.startswith(ASF_DATA) and not _has_last_asf_packet(file, at, length):
            return False
        was_last = bool(header[5] & 4) if container == "ogg" else header.startswith(PROGRAM_STREAM_END)
        at += length
    return at == end <= size and (was_last or container != "ogg")


def _is_whole_transport_stream(file: IO[bytes], size: int) -> bool:
    """It declares no length, so only its last packets can show a cut."""
    file.seek(0)
    sync, length = (0, 188) if file.read(752)[::188] == b"GGGG" else (4, 192)
    file.seek(max(0, size // length - TRANSPORT_PACKETS_READ) * length)
    tail = file.read()
    if len(tail) % length or tail[sync::length].strip(b"G"):
        return False
    owed: dict[int, int] = {}  # by stream: the bytes that its latest unit declared, and has not had yet
    for at in range(sync, len(tail), length):
        packet = tail[at : at + 188]
        stream, payload = (packet[1] & 0x1F) << 8 | packet[2], packet[5 + packet[4] if packet[3] & 0x20 else 4 :]
        if packet[1] & 0x40:
            owed[stream] = 6 + int.from_bytes(payload[4:6], "big") if payload.startswith(b"\0\0\1") else 0
        owed[stream] = owed.get(stream, 0) - len(payload)
    return max(owed.values(), default=0) <= 0


def _is_whole_avi_list(file: IO[bytes], at: int, length: int) -> bool:
    """Its chunks have names, which a part that was never written lacks."""
    end = at + length
    while at + 8 <= end:
        file.seek(at)
        name, size = file.read(4), int.from_bytes(file.read(4), "little")
        if not name.strip(b"\0"):
            return False
        at += 12 if name in (b"RIFF", b"LIST") else 8 + size + size % 2
    return True


def _has_last_asf_packet(file: IO[bytes], at: int, length: int) -> bool:
    """Its packets follow 50 bytes of header, are of one size, and start with flags that are never all zero."""
    file.seek(at + 40)
    if packets := int.from_bytes(file.read(8), "little"):
        file.seek(at + length - max(0, length - 50) // packets)
    return not packets or any(file.read(4))


def _matroska_element(header: bytes) -> tuple[int, int | None]:
    """The lengths of its header and its body. A live recording leaves the second open."""
    start = 9 - header[0].bit_length()
    width = 9 - header[start : start + 1].ljust(1, b"\0")[0].bit_length()
    largest = 2 ** (7 * width) - 1
    size = int.from_bytes(header[start : start + width], "big") & largest
    return start + width, None if size == largest else size


def _matroska_length(header: bytes) -> int | None:
    if header[0] < 0x10:
        return None
    own, body = _matroska_element(header)
    return own if body is None or header.startswith((MATROSKA_SEGMENT, MATROSKA_CLUSTER)) else own + body


def _mov_length(header: bytes) -> int | None:
    size = int.from_bytes(header[:4], "big")
    size = int.from_bytes(header[8:16], "big") if size == 1 else size
    known = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"meta", b"sidx", b"styp")
    return size if size >= 8 and header[4:8] in known else None


def _avi_length(header: bytes) -> int | None:
    size = int.from_bytes(header[4:8], "little")
    return 8 + size if header.startswith(b"RIFF") and 0 < size < 2**32 - 1 else None


def _asf_length(header: bytes) -> int | None:
    size = int.from_bytes(header[16:24], "little")
    return size if header.startswith((ASF_HEADER, ASF_DATA)) and size >= 24 else None


def _flv_length(header: bytes) -> int | None:
    if header.startswith(b"FLV"):
        return int.from_bytes(header[5:9], "big") + 4
    return 15 + int.from_bytes(header[1:4], "big") if header[0] & 0x1F in (8, 9, 18) else None


def _ogg_length(header: bytes) -> int | None:
    return 27 + header[26] + sum(header[27 : 27 + header[26]]) if header.startswith(b"OggS") else None


def _program_stream_length(header: bytes) -> int | None:
    if not header.startswith(b"\0\0\1"):
        padding = len(header) - len(header.lstrip(b"\0"))  # a Video CD has 20 zeros between packs
        return padding - 2 if 2 < padding < HEADER_BYTES and header[padding] == 1 else None
    if header[3] == 0xBA:
        return 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
    return 4 if header.startswith(PROGRAM_STREAM_END) else 6 + int.from_bytes(header[4:6], "big")


# From a unit's first bytes, how far on the next one starts. None if they are not a unit's.
_UNIT_LENGTHS: dict[str, Callable[[bytes], int | None]] = {
    "matroska": _matroska_length,
    "mov": _mov_length,
    "avi": _avi_length,
    "asf": _asf_length,
    "flv": _flv_length,
    "ogg": _ogg_length,
    "mpeg": _program_stream_length,
}
