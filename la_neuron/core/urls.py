"""A URL as it may be shown or saved."""

import re

HIDDEN = "***"
# People leave /, ?, # and @ unescaped in passwords, so once one may have begun, it runs to the last @.
_CREDENTIALS = re.compile(r"(?:[^/?#]*[:@].*|[^/?#]*)@", re.DOTALL)


def without_secrets(location: str) -> str:
    """Hides the user, the password and the query, as each may hold a token. A path or a hub id stays as it is."""
    scheme = re.match(r"\s*[A-Za-z][\w+.-]*://", location)
    if not scheme and not re.match(r"[^/\\@]*:[^\\]*@", location):
        return location
    start = scheme[0] if scheme else ""
    rest = location.removeprefix(start)
    if credentials := _CREDENTIALS.match(rest):
        if re.search(r"\?.*=", credentials[0]):  # that @ may be in the query, and then so is what follows it
            return start + HIDDEN
        rest = f"{HIDDEN}@{rest[credentials.end() :]}"
    return start + re.sub(r"\?.+", f"?{HIDDEN}", rest, flags=re.DOTALL)
