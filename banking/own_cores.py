"""Corrects what `rackbank explain` says of a class whose Slurm jobs have cores to themselves.

Slurm can confine each job to cores that no other job uses. Weights have no effect on such a job.
"""

from dataclasses import replace

from rackbank.banking.explanation import Explanation
from rackbank.banking.losses import SIGNIFICANT_LOSS
from rackbank.common.amounts import format_cpus

_ALONE = "have cores to themselves, so shares have nothing to decide"


def with_own_cores(
    found: Explanation, name: str, usage: float, alone: float, trouble: str = ""
) -> Explanation:
    """Corrects an explanation for the `alone` CPUs of a class's `usage` that are in such jobs.

    If that is nearly all, no advice about shares would help. A `max` holds regardless.
    `trouble` is the sentence that says that the class is short or hogging, if it is.
    """
    if found.limit == "max" or not alone > SIGNIFICANT_LOSS * usage > 0:
        return found
    if alone > (1 - SIGNIFICANT_LOSS) * usage:
        note = f"Its Slurm jobs {_ALONE}. For more, ask Slurm for more cores."
        gets = trouble or f"{name} gets {format_cpus(usage)} CPUs."
        return Explanation("demand", f"{gets} {note}", {}, (note,))
    note = f"It uses {format_cpus(alone)} CPUs in Slurm jobs that {_ALONE} there."
    return replace(found, text=f"{found.text} {note}", notes=(*found.notes, note))
