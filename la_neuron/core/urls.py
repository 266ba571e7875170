"""A URL as it may be shown or saved."""

import re

HIDDEN = "***"
# People leave /, ?, # and @ unescaped in passwords, so once one may have begun, it runs to the last @.
_CREDENTIALS = re.compile(r"(?:[^/?#]*[:@].*|[^/?#]*)@", re.DOTALL)
_PASSWORD_IN_PATH = re.compile(r"(?:password|passwd|pass|pwd|token)=(.*)", re.IGNORECASE | re.DOTALL)  # some cameras'
_WITHOUT_SCHEME = re.compile(r"[^/\\@]*:[^\\]*@|[^?]*\?[\w.-]+=")  # it has a password or a query all the same
_HOST = re.compile(r"(?:\[[^/]*\]|[^/?#:@]*)(?::[0-9]+)?/")


def without_secrets(location: str) -> str:
    """Hides the user, the password and the query, as each may hold a token. A path or a hub id stays as it is."""
    scheme = re.match(r"\s*[A-Za-z][\w+.-]*://", location)
    if not scheme and not _WITHOUT_SCHEME.match(location):
        return location
    start = scheme[0] if scheme else ""
    rest = location.removeprefix(start)
    if password := _PASSWORD_IN_PATH.search(rest):
        if "@" in password[1] and not _HOST.match(rest):  # what comes before may be the start of a user's password
            return start + HIDDEN
        rest = rest[: password.start(1)] + HIDDEN
    if credentials := _CREDENTIALS.match(rest):
        if re.search(r"\?.*=", credentials[0]):  # that @ may be in the query, and then so is what follows it
            return start + HIDDEN
        rest = f"{HIDDEN}@{rest[credentials.end() :]}"
    return start + re.sub(r"\?.+", f"?{HIDDEN}", rest, flags=re.DOTALL)
