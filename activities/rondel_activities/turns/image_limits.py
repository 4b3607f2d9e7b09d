"""Scaling down an image that its provider would refuse. The store keeps the image as it came.

This is done for each request, since the limits depend on the model and on how many images the request holds.
"""

from __future__ import annotations

import base64
import threading
from collections.abc import Mapping, Sequence

from cachetools import LRUCache, cached

from rondel_core import limits
from rondel_core.config.providers import ModelRoute
from rondel_core.messages.conversation import Attachment
from rondel_formats.attachments import scaled_down

_LONGEST_SIDE = 8000
# Claude's own limits. Its 5 MB are of the image in base64.
_MANY_IMAGES, _LONGEST_SIDE_OF_MANY = 20, 2000
_CLAUDES_MOST_BYTES = 5 * limits.MEGABYTE * 3 // 4


def within_limits(
    files: Sequence[Attachment], contents: Mapping[str, str], route: ModelRoute
) -> dict[str, str]:
    """Give `contents` with each oversized image scaled down. Both mappings hold files in base64, by key."""
    is_claude = route.protocol == "messages" or route.traits.claude is not None
    images = [file for file in files if "pixels" in file]
    side = _LONGEST_SIDE_OF_MANY if is_claude and len(images) > _MANY_IMAGES else _LONGEST_SIDE
    most_bytes = _CLAUDES_MOST_BYTES if is_claude else limits.ATTACHMENT_BYTES
    fitted = dict(contents)
    for image in images:
        key = image["key"]
        if max(image["pixels"]) > side or len(contents[key]) * 3 // 4 > most_bytes:
            fitted[key] = _scaled(key, contents[key], side, most_bytes)
    return fitted


# Cached, because every later turn of a conversation sends its images again.
@cached(
    LRUCache(128 * limits.MEGABYTE, getsizeof=len),
    key=lambda key, _, side, most_bytes: (key, side, most_bytes),
    lock=threading.Lock(),
)
def _scaled(key: str, encoded: str, side: int, most_bytes: int) -> str:
    return base64.b64encode(scaled_down(base64.b64decode(encoded), side, most_bytes)).decode()
