"""Puts text into a submit description."""

from glideway.common.errors import RejectedError


def literal(value: object) -> str:
    """A value as text in which HTCondor expands no macro."""
    text = str(value)
    if "$$" in text or not text.isprintable() or text.endswith(("\\", " ")):
        raise RejectedError(
            f"a submit description cannot hold {text!r}; choose a name without `$$` "
            "or control characters, and with no backslash or space at its end"
        )
    return text.replace("$", "$(DOLLAR)")
