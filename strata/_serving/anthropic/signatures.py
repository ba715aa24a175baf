"""A client sends a thinking block's signature back unread, so it can carry a thought that is not shown."""

import base64

_PREFIX = "strata:"


def sign(hidden_thought: str) -> str:
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def hidden_thought(signature: str) -> str:
    """Nothing, if another server made the signature."""
    if not signature.startswith(_PREFIX):
        return ""
    return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
