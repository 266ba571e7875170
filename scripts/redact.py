"""Shows its input, and appends it to a report without what would tell whose machine it came from.

COMMAND | python3 scripts/redact.py REPORT [LABEL=PRIVATE-TEXT...]

It needs only Python itself, as it also records the installation.
"""

import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

PUBLIC_PATHS = r"(?:usr/(?:s?bin|lib|src)|lib|lib64|s?bin|dev/neuron\d*|proc|sys|var/lib/(?:dkms|dpkg)|opt/aws)\b"
PUBLIC_HOSTS = r"(?:(?:apt|pip)\.repos\.neuron\.amazonaws\.com|pypi\.org|files\.pythonhosted\.org)(?![\w.@:-])"
WORD = r"""[^\s'"`<>(),;]"""
DOMAINS = (
    "com|net|org|io|ai|co|dev|app|cloud|edu|gov|internal|local|lan|corp|example|(?!py|so|sh|pt|pb|md|gz|cc)[a-z]{2}"
)
ADDRESS = (
    rf"^(?:Hit|Get|Ign|Err):\d+ (?!https://{PUBLIC_HOSTS}).*"  # apt names a repository's suite and packages too
    rf"|\b[a-z][a-z0-9+]*://(?!{PUBLIC_HOSTS})\S*[^\s'\"`),.;:]|\barn:aws\S+|[\w.+-]+@[\w-]+(?:\.[\w-]+)+"
    rf"|(?<![\w./-])(?!{PUBLIC_HOSTS})(?:[\w-]+\.)+(?:{DOMAINS})(?![\w-]|\.\w)"
)
PRIVATE = {
    "path": (  # up to a package's own files, which a traceback needs
        rf"(?:(?:(?<![\w.>/*-])|(?<=-[IL]))~?/(?!{PUBLIC_PATHS})|(?<![\w.>/])\.\.?/)(?=[\w.])"
        rf"{WORD}*?(?=/site-packages/|:?(?!{WORD}))"
    ),
    "host": (  # 2.30.51.0 is a version
        r"\bip-\d+-\d+-\d+-\d+[\w.-]*|(?<![\w.-])(?![0-2]\.)(?:\d{1,3}\.){3}\d{1,3}\b(?!\.\d)"
        r"|\b(?:[0-9a-f]{1,4}:){3,7}[0-9a-f:]+|\b[0-9a-f]{4}(?::[0-9a-f]{1,4})*::[0-9a-f:]*\b|(?<=host=')[^']+"
    ),
    "id": r"\b(?:i|ami|vol|vpc|subnet|sg)-[0-9a-f]{8,17}\b|(?<![\d.])\d{12}(?![\d.]\d)\b",
    "secret": r"\bhf_[A-Za-z0-9]{20,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b",
}
SECRET_VARIABLES = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|PROXY|PROFILE|INDEX_URL|ENDPOINT", re.IGNORECASE)
SHORTEST_SECRET = 4  # a shorter value is a switch, such as 1
STOCK_NAMES = ("root", "ubuntu", "localhost", "default", "true", "false")


def redactor(named: list[tuple[str, str]]) -> Callable[[str], str]:
    """`named` are labels with the texts that they stand for."""
    found = [("secret", value) for name, value in os.environ.items() if SECRET_VARIABLES.search(name)]
    found += [("host", socket.gethostname()), *(("user", os.environ.get(name, "")) for name in ("USER", "SUDO_USER"))]
    labels = {text: label for label, text in found if len(text) >= SHORTEST_SECRET and text not in STOCK_NAMES}
    labels |= {text: label for label, text in named if text}
    texts = "|".join(map(re.escape, sorted(labels, key=len, reverse=True))) or "(?!)"
    # All in one sweep, so that a private word within a path or an address does not cut that in two.
    kinds = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in PRIVATE.items())
    private = re.compile(rf"(?P<address>{ADDRESS})|(?<![\w-])(?:{texts})(?![\w-])|{kinds}")
    return lambda line: private.sub(lambda match: f"<{match.lastgroup or labels[match[0]]}>", line)


def main(report: str, *named: str) -> None:
    redact = redactor([(label, text) for label, _, text in (each.partition("=") for each in named)])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input, whose last words it should keep
    with Path(report).open("a", encoding="utf-8") as file:
        for line in sys.stdin.buffer:
            print(redact(line.decode(errors="replace")), end="", file=file, flush=True)
            sys.stdout.buffer.write(line)
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
