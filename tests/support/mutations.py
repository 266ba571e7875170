"""Seeded damage to files, for the tests that only our own errors come out."""

import json
import random

ODD_NUMBERS = [True, -1, 0, 2**31, 10**30, 1e308, float("nan")]
ODD_VALUES = [*ODD_NUMBERS, None, "", "\0", "\ud800", "../x", "x" * 300, "x" * 5000, [], [[]], {}, {"a": 1}]
ODD_BYTES = [b"", b"\0", b"\xff\xfe", b'"', b"\n", b",", b"-", b"e999", b"9" * 5000, b"[" * 5000, b"<box>", b"<ref>"]


def mutations(data, count, seed=0):
    """Damaged copies of a file: by the byte, and where it is JSON Lines, by the value."""
    chance = random.Random(seed)
    for index in range(count):
        if index % 3 and data.startswith(b"{"):
            records = [json.loads(line) for line in data.splitlines()]
            _spoil(chance.choice(records), chance)
            yield "".join(json.dumps(record) + "\n" for record in records).encode()
        else:
            start = chance.randrange(len(data))
            noise = chance.choice([*ODD_BYTES, chance.randbytes(3)])
            yield data[:start] + noise + data[start + chance.choice([0, 1, 8, len(data)]) :]


def _spoil(container, chance):
    key = chance.choice(list(container) if isinstance(container, dict) else range(len(container)))
    if isinstance(container[key], dict | list) and container[key] and chance.random() < 0.7:
        _spoil(container[key], chance)
    elif chance.random() < 0.15:
        del container[key]
    else:
        container[key] = chance.choice(ODD_VALUES)
