"""Cuts what a sink sends into batches of a bounded size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], max_bytes: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields the items in order. One that is larger than `max_bytes` is a batch of its own."""
    batch: list[T] = []
    total = 0
    for item in items:
        length = size(item)
        if batch and total + length > max_bytes:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += length
    if batch:
        yield batch
