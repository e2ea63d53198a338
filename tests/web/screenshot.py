"""Renews docs/charts/page.png, from five simulated minutes of 144 nodes. It needs chromium.

python -m tests.web.screenshot
"""

import math
import random
import time
from datetime import UTC, datetime
from pathlib import Path

from rackbank.hierarchy.documents.document import Document
from rackbank.hierarchy.wire.local import Publish
from rackbank.sims.cluster.members import CLUSTER_ID
from tests.simulated import PERIOD, settled
from tests.web.browser import VIEWPORT, chromium
from tests.web.harness import SimulatedAgent, running, service_for

PICTURE = Path(__file__).parents[2] / "docs/charts/page.png"
STEPS, STEP_S = 150, 2
POLICY = """
[classes.web]
share = 40
[classes.batch]
share = 25
[classes."batch/etl"]
share = 2
[classes."batch/adhoc"]
[classes.research]
share = 15
[classes."research/genomics"]
[classes."research/climate"]
[classes.ml]
share = 12
[classes.ci]
share = 6
max = "4%"
[classes.backup]
share = 2
"""


def act(cluster, step, rng):
    if step % 2 == 0:
        for row in range(1, 5):
            wave = 0.35 * math.sin(step / 14) + rng.uniform(-0.1, 0.1)
            cluster.demand("web", (5.5 - row) * 3 * (1 + wave), f"w{row}r[1-9]n[1-4]")
    if step == 0:
        cluster.demand("batch/etl", 24, "w[1-4]r[1-9]n[1-4]")
        cluster.demand("batch/adhoc", 6, "w[2-3]r[1-9]n[1-4]")
        cluster.demand("research/climate", 32, "w[2-4]r[2-8]n[1-4]")
        cluster.demand("ci", 8, "w[1,4]r[1-9]n[1-4]")
    if step == 35:
        cluster.demand("ml", 32, "w4r[7-9]n[1-4]")
        cluster.demand("ml", 32, "w3r[8-9]n[1-2],w1r3n1")
        cluster.demand("ml", 3, "w1r[1-2]n[1-4],w2r6n[1-3]")
    if step == 60:
        cluster.demand("research/genomics", 24, "w[1-2]r[5-9]n[1-4]")
        cluster.members.kill(cluster.manager("/row3/r4"))
    if step == 100:
        text, now = POLICY.replace('"4%"', '"6%"'), datetime.fromtimestamp(cluster.now, UTC)
        policy = Document("policy", 2, text, "simulator", now.isoformat())
        cluster.ask("w1r1n1", Publish(policy.signed(CLUSTER_ID, cluster.members.operator_key)))
    if step in (80, 125):
        cluster.members.kill(cluster.seatless("/row2/r7")[0])
    if step == 90:
        for name in {*cluster.hosts} - {*cluster.running()}:
            cluster.members.start(name)
    if step % 40 in (10, 32):
        cluster.demand("backup", 2 * (step % 40 == 10), "w[1-2]r[1-4]n[1-4]")


def main():
    layout = {f"/row{w}/r{r}": f"w{w}r{r}n[1-4]" for w in range(1, 5) for r in range(1, 10)}
    cluster, rng = settled(layout, policy=POLICY, cpus=32, encrypted=False), random.Random(1)
    source, past = SimulatedAgent(cluster, "w1r1n1"), []
    cluster.members.wall_offset_s = 0.0
    for step in range(STEPS):
        act(cluster, step, rng)
        cluster.run(STEP_S / PERIOD)
        past.append((cluster.now, source.answer("GetShares")))

    # The simulated clock starts at 0, so its times are shifted to end now.
    shift_s, answer = time.time() - cluster.now, source.answer

    def shifted(request, **fields):
        data = answer(request, **fields)
        timed = (each for each in data.get("events", ()) if each["time"])
        events = [each | {"time": each["time"] + shift_s} for each in timed]
        return data | {"events": events} if events else data

    source.answer = shifted
    service, access = service_for(source)
    for at, shares in past:
        service.series.add(at + shift_s, shares)
    with running(service, access) as server, chromium() as browser:
        page = browser.new_page(viewport=VIEWPORT, timezone_id="UTC")
        page.goto(server.url + "#class=ml")
        for shown in (".why:not(:empty)", ".tile", "#tree .line", "#events li", ".live"):
            page.locator(shown).first.wait_for()
        page.get_by_text("Live · from").wait_for()
        page.locator("#tree summary", has_text="row2").click()
        page.screenshot(path=PICTURE, full_page=True)


if __name__ == "__main__":
    main()
