"""`rackbank demo`."""

import click

from rackbank.clients.cli import options
from rackbank.clients.cli.output import print_json


@click.command()
@options.signals_option
@options.json_option
def demo(signals: bool, as_json: bool) -> None:
    """Watch shares take hold on real processes. Takes about 20 s, and cleans up after itself.

    Four nodes in two racks run busy processes in three classes, with shares of 60, 30 and 10.
    The third runs on one node only. Plain weights give it 2.5% of the cluster; banking, 10%.

    \b
    Example:
      rackbank demo
    """
    from rackbank.clients.cli.trying.demonstration import run_demo

    result = run_demo(signals=signals, to_stderr=as_json)
    if as_json:
        print_json(result)
