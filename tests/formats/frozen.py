"""Files that releases wrote, which must open in every later one. Never regenerate them.

A name ends in the format's version, or in the release that added to that format.
Their keys were made for these tests, and belong to no cluster.
"""

import base64
import functools
import json
import zlib
from pathlib import Path


@functools.cache
def frozen(name):
    return json.loads(Path(__file__).with_name(name).read_text())


def unpack_frozen(name, folder):
    texts, packed = (frozen(name).get(key, {}).items() for key in ("files", "zlib_base64"))
    files = {relative: text.encode() for relative, text in texts}
    files |= {relative: zlib.decompress(base64.b64decode(text)) for relative, text in packed}
    for relative, content in files.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(content)
        (folder / relative).chmod(0o600)
