"""The check for NumPy, SciPy and matplotlib, which are optional because no agent needs them."""

import importlib.util

from rackbank.common.errors import Failure


def require_package(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Failure(
            f"{purpose} needs {package}; in rackbank's source folder, pip install '.[sim]'"
        )
