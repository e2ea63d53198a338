"""Small files of other schedulers, and ways to write more."""

import json

FAIR = """\
<?xml version="1.0"?>
<allocations>
  <queue name="root">
    <aclSubmitApps> </aclSubmitApps>
    <aclAdministerApps>keeper</aclAdministerApps>
    <queue name="web">
      <weight>3.0</weight>
      <minResources>2048 mb, 4 vcores</minResources>
      <aclSubmitApps>*</aclSubmitApps>
    </queue>
    <pool name="batch">
      <maxResources>40% cpu, 90% memory</maxResources>
      <maxRunningApps>7</maxRunningApps>
      <aclSubmitApps> data</aclSubmitApps>
      <queue name="etl"><weight>2</weight><aclSubmitApps>loader,cron ops</aclSubmitApps></queue>
      <queue name="adhoc"/>
    </pool>
  </queue>
  <defaultQueueSchedulingPolicy>drf</defaultQueueSchedulingPolicy>
</allocations>
"""

QUEUES = {
    "root.queues": "web, batch",
    "root.web.capacity": "75",
    "root.web.maximum-capacity": "-1",
    "root.batch.capacity": "25",
    "root.batch.maximum-capacity": "50",
    "root.batch.queues": "etl,adhoc",
    "root.batch.etl.capacity": "80",
    "root.batch.adhoc.capacity": "20",
    "root.batch.adhoc.maximum-capacity": "40",
    "root.batch.accessible-node-labels.gpu.capacity": "100",
    "root.batch.accessible-node-labels.gpu.maximum-capacity": "50",
}
DOMINANT = {
    "resource-calculator": "org.apache.hadoop.yarn.util.resource.DominantResourceCalculator"
}

DUMP = """\
# Account - 'example':Fairshare=9
QOS - 'quick':Priority=5
Cluster - 'main':Fairshare=1
Parent - 'root'
User - 'root':DefaultAccount='root':Fairshare=1
Account - 'science':Description='the dean's: own':Fairshare=30:GrpTRES=cpu=64,gres/gpu:big=2
Account - "arts":MaxWall=1-00:00:00:FairShare=10
Parent - 'science'
Account - bio:Fairshare=2
Account - 'geo'
Parent - 'bio'
User - 'u1':Partition='long':DefaultAccount='arts':Fairshare=2147483647
User - 'u1':Partition='short':DefaultAccount='arts':Fairshare=parent
User - 'u2':DefaultAccount='bio':Fairshare=1
Parent - 'arts'
User - 'u1':DefaultAccount='arts':Fairshare=1
"""

TITLES = "Account", "User", "Par Name", "Share", "GrpTRES"
ASSOCIATIONS = [
    (0, "root", "", "", "1", ""),
    (1, "root", "root", "", "1", ""),
    (1, "science", "", "root", "30", "cpu=64"),
    (2, "bio", "", "science", "2", ""),
    (3, "bio", "u1", "", "parent", ""),
    (3, "bio", "u2", "", "1", ""),
    (2, "geo", "", "science", "1", ""),
    (1, "arts", "", "root", "10", ""),
    (2, "arts", "u1", "", "1", ""),
]
"""What `DUMP` says, each row led by its depth."""


def fair(queues):
    return f"<allocations>\n{queues}\n</allocations>\n"


def _named(settings):
    return {f"yarn.scheduler.capacity.{key}": value for key, value in settings.items()}


def capacity(settings):
    lines = [
        f"<property><name>{name}</name><value>{value}</value></property>\n"
        for name, value in _named(settings).items()
    ]
    return f"<configuration>\n{''.join(lines)}</configuration>\n"


def listing(*, tree=False, widths=None, end=""):
    """With `tree`, indents stand in for the parents' column. Without `widths`, as by -P."""
    rows = [[*TITLES], *([" " * depth * tree + name, *rest] for depth, name, *rest in ASSOCIATIONS)]
    rows = [row[:2] + row[3:] for row in rows] if tree else rows
    if widths is None:
        return "".join("|".join(row) + end + "\n" for row in rows)
    rows.insert(1, ["-" * widths] * len(rows[0]))
    lines = []
    for row in rows:
        cells = [cell if len(cell) <= widths else cell[: widths - 1] + "+" for cell in row]
        first = cells[0].ljust(widths) if tree else cells[0].rjust(widths)
        lines.append(" ".join([first, *(cell.rjust(widths) for cell in cells[1:])]) + " \n")
    return "".join(lines)


CAPACITY_FORMS = {
    "xml": capacity(QUEUES),
    "rest": json.dumps({"property": [{"name": k, "value": v} for k, v in _named(QUEUES).items()]}),
    "table": json.dumps([{"Properties": _named(QUEUES)}], indent=1),
    "lines": "".join(f"{name}={value}\n" for name, value in _named(QUEUES).items()),
}
SLURM_FORMS = {
    "dump": DUMP,
    "-P": listing(),
    "-p": listing(end="|"),
    "-P tree": listing(tree=True),
    "aligned": listing(widths=10),
    "aligned tree": listing(widths=10, tree=True),
}
FILES = {"fair": FAIR} | CAPACITY_FORMS | SLURM_FORMS
