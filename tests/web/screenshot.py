"""Renews docs/charts/page.png: the real page, on a desktop and a phone. It needs chromium.

    python -m tests.web.screenshot

The figures are from a simulated minute of a campus with 16 nodes and about 50 users.
"""

import io
import math
import random
import time
from pathlib import Path

from PIL import Image

from tests.simulated import racks
from tests.web.browser import PHONE, chromium, show
from tests.web.campus import Campus
from tests.web.harness import running, service_for

PICTURE = Path(__file__).parents[2] / "docs/charts/page.png"
STEPS, STEP_S = 30, 2
HEIGHT, WIDTH, GAP = 1040, 1240, 16
USERS = {
    "bio": "abe bea cal dot eli fay gus hal ida jo kim lev mia ned ola pia raj sam tia uma",
    "chem": "ali ben cat dan ed flo gil hana ivo jan kai lia max nia oz pat",
    "k8s": "team-api team-data team-ml team-search",
}
CROWDING = {"bio/di": 12, "bio/raj": 20}
"""These users want so many CPUs each of `r2n1`, where Ana is too."""


def start_users(cluster, rng):
    cluster.demand("bio/bo", 32)
    others = sorted(cluster.hosts.keys() - {"r2n1"})
    for name in (f"{parent}/{each}" for parent, names in USERS.items() for each in names.split()):
        for node in () if name in CROWDING else rng.sample(others, 2):
            cluster.demand(name, rng.uniform(0.2, 1.3), node)
    cluster.demand("k8s/team-ml", 6, "r4n[1-4]")
    cluster.demand("bio/di", 0)
    for name, cpus in {"chem/dan": 6, "chem/lia": 2.5}.items():
        cluster.demand(name, cpus, "r3n[1-2]")


def main():
    source, rng, past = Campus(racks(4, 4), cpus=32), random.Random(1), []
    cluster = source.cluster
    start_users(cluster, rng)
    for step in range(STEPS):
        cluster.demand("bio/ana", 24 + 3 * math.sin(step / 2) * (step < STEPS / 3), "r2n1")
        for name, cpus in CROWDING.items() if step == STEPS // 3 else ():
            cluster.demand(name, cpus, "r2n1")
        cluster.sleep(STEP_S)
        past.append(source.answer("GetShares"))

    service, access = service_for(source)
    for steps_ago, shares in zip(range(STEPS, 0, -1), past, strict=True):
        service.series.add(time.time() - STEP_S * steps_ago, shares)
    picture = Image.new("RGB", (WIDTH + GAP + PHONE["width"], HEIGHT), "white")
    with running(service, access) as server, chromium() as browser:
        for choices, left, width, scheme in [
            ("", 0, WIDTH, "light"),
            ("user=ana&span=live", WIDTH + GAP, PHONE["width"], "dark"),
        ]:
            size = {"width": width, "height": HEIGHT}
            page = browser.new_page(viewport=size, color_scheme=scheme, timezone_id="UTC")
            show(page, server, choices)
            page.locator(".why, dt:text-is('Members')").wait_for()
            picture.paste(Image.open(io.BytesIO(page.screenshot())), (left, 0))
    picture.save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
