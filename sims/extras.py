"""NumPy, SciPy and matplotlib are an extra, as an agent needs none of them."""

import importlib.util

from rackbank.topology.text.inputs import Failure


def require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Failure(
            f"{purpose} needs {package}; in rackbank's source folder, pip install '.[sim]'"
        )
