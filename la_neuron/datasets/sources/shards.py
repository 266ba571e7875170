"""One of several runs that share a job's files, with no word between them."""

import hashlib
import re
from typing import NamedTuple

from la_neuron.core.errors import SettingsError
from la_neuron.core.storage.s3 import is_remote
from la_neuron.datasets.sources.listing import Listed


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    @classmethod
    def parse(cls, given: "str | tuple[int, int] | None") -> "Shard":
        if given is None:
            return cls()
        text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not int(match[2]):
            raise SettingsError(f"a shard is written I/N, such as 0/4 for the first of four, not {text!r:.40}")
        number, total = map(int, match.groups())
        if number >= total:
            raise SettingsError(f"shards count from 0, so the last of {total} is {total - 1}/{total}, not {text}")
        return cls(number, total)


def name_hash(file: Listed, listed_from: str) -> int:
    """It decides the file's shard. By the name alone, so that files may come and go, and be mounted anywhere."""
    name = file.path if is_remote(file.path) else file.image.removeprefix(f"{listed_from.rstrip('/')}/")
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:8], "big")
