"""Taking the passwords and signatures of URLs out of text that is shown or stored."""

import re

#: Finds the password of a URL. Digits and a slash after the colon are a port.
PASSWORD = re.compile(r"(://[^/\s:]*):(?!\d+(?:[/\s]|$)|:)(\S*)@")
#: Finds a parameter that signs a URL, with the ? or & before it.
SIGNATURE = re.compile(
    r"[?&](x-amz-[\w-]+|x-goog-[\w-]+|[\w-]*(signature|token|key|keyid|passw(or)?d|secret)|sig|expires)=[^&\s'\"]*",
    re.I,
)


def redact(text: str) -> str:
    """`text` without the passwords and signatures of its URLs."""
    return SIGNATURE.sub("", PASSWORD.sub(r"\1@", text)) if "://" in text else text
