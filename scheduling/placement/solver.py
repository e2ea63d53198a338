"""What a driver calls to meet a `Solve`. It may take a second, so no agent calls it itself."""

from rackbank.scheduling.placement.puzzle import Puzzle, Solution

NO_SOLVER = "OR-Tools isn't installed; it comes with `pip install 'rackbank[data]'`"


def solve(puzzle: Puzzle) -> Solution | str:
    """Or says why it can't."""
    try:
        from rackbank.scheduling.placement import quincy
    except ImportError:
        return NO_SOLVER
    try:
        return quincy.solve(puzzle)
    except ArithmeticError as error:
        return str(error)
