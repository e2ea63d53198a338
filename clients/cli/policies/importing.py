"""`rackbank policy import`."""

import click

from rackbank.clients.cli.options import ignored_cluster_option, json_option
from rackbank.clients.cli.output import print_json, warn


@click.command("import")
@click.argument("file")
@click.option("--match-users", is_flag=True, help="Also adopt each user's logins, in one class.")
@ignored_cluster_option
@json_option
def import_file(file: str, match_users: bool, as_json: bool) -> None:
    """Print the policy for a YARN or Slurm file. Needs no cluster.

    FILE is a fair-scheduler.xml, a capacity-scheduler.xml, or what `sacctmgr dump` or `sacctmgr
    show assoc` wrote. Warnings say what can't be carried over.

    \b
    Example:
      rackbank policy import /etc/hadoop/conf/fair-scheduler.xml > policy.toml
    """
    from rackbank.clients import import_policy

    data = import_policy(file, match_users=match_users)
    warn(*data["warnings"])
    if as_json:
        print_json(data)
    else:
        click.echo(data["text"].encode(), nl=False)  # As UTF-8, whatever the locale.
