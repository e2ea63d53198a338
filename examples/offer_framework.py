"""A framework in Mesos's style: it wants one task in each of two racks, and declines the rest.

rackbank dev up && python examples/offer_framework.py
"""

from rackbank.clients import Framework, Task

tasks: dict[str, Task] = {}

with Framework("research", cpus=0.1, memory="64M") as framework:
    while len(tasks) < 2:
        offer = framework.next_offer(timeout=60)
        if offer.location in tasks:
            offer.decline(refuse=10)
            continue
        for lease in offer.accept():  # There are none if the offer has expired.
            tasks[offer.location] = lease.run(["printenv", "RACKBANK_NODE"])
    framework.suppress()

    for rack, task in sorted(tasks.items()):
        print(f"{rack}: {task.result().text} on {task.stdout.decode().strip()}")
