"""What counts as a live source, and how FFmpeg is told to open it."""

import os
import re
import sys
from dataclasses import dataclass, field

from la_neuron.core.errors import InputError
from la_neuron.core.urls import without_secrets

_URL = re.compile(r"(rtsps?|https?)(://.*)", re.IGNORECASE | re.DOTALL)
_CAMERA = re.compile(r"[0-9]{1,3}|/dev/video[0-9]+|/dev/v4l/.+|video=.+")
PROTOCOLS = "http,https,httpproxy,tcp,tls,crypto"  # not `file`, which a playlist could name


@dataclass(frozen=True)
class Source:
    name: str  # which may be shown and saved
    location: str = field(repr=False)
    format: str | None = None
    options: dict[str, str] = field(default_factory=dict)


def is_live(location: str) -> bool:
    """A file or a folder may have a name like a camera's."""
    is_stored = os.path.isfile(location) or os.path.isdir(location)  # noqa: PTH112, PTH113  (a name may be too long)
    return bool(_URL.fullmatch(location) or (_CAMERA.fullmatch(location) and not is_stored))


def parse_source(source: object) -> Source:
    text = os.fspath(source) if isinstance(source, os.PathLike) else str(source)
    if url := _URL.fullmatch(text):
        return _stream(url[1].lower(), url[2])
    if _CAMERA.fullmatch(text):
        return _camera(text)
    raise InputError(
        f"{without_secrets(text)!r:.200} is not a live source. Give an rtsp://, rtsps://, http:// or https:// "
        "address, or a camera's number. For a file, whose frames should not be skipped, use pages() or "
        "detect_dataset()"
    )


def _stream(scheme: str, rest: str) -> Source:
    import certifi

    options = {
        "protocol_whitelist": PROTOCOLS,
        "tls_verify": "1",
        "ca_file": os.environ.get("SSL_CERT_FILE") or certifi.where(),
        "rtsp_transport": "tcp",  # UDP loses packets, which smears the frames
        "allowed_media_types": "video",
        "live_start_index": "-1",  # HLS's newest segment
        "analyzeduration": "500000",  # microseconds
    }
    return Source(without_secrets(scheme + rest), scheme + rest, None, options)


def _camera(text: str) -> Source:
    name = f"camera {text}"
    if text.startswith("video="):
        return Source(name, text, "dshow")
    if text.isdigit() and sys.platform == "win32":
        raise InputError("Windows knows a camera by its name in the Device Manager. Give it as 'video=NAME'")
    if text.isdigit() and sys.platform == "darwin":
        return Source(name, f"{text}:none", "avfoundation", {"framerate": "30"})  # few offer FFmpeg's 29.97
    return Source(name, f"/dev/video{text}" if text.isdigit() else text, "v4l2")
