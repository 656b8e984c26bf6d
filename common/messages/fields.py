"""The bounded types that messages are made of."""

from typing import Annotated

from msgspec import Meta

MAX_NAME = 128
MAX_TEXT = 1000
MAX_TOOL = 255  # as in Galaxy
MAX_COUNT = 2**53  # exact as a float, which is what Graphite stores

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Time = Annotated[float, Meta(ge=0, le=1e11)]  # seconds: a duration, or since 1970
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
Tool = Annotated[str, Meta(max_length=MAX_TOOL)]
