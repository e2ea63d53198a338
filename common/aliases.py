"""Type aliases that several packages share. Every command loads this module, so keep it light."""

import os
from typing import Any

Json = dict[str, Any]
"""A JSON object, such as an agent's reply or what a command prints with `--json`."""
PathLike = str | os.PathLike[str]
