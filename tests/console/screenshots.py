"""Takes the README's pictures from a real appliance. With `--all FOLDER`: every page, light, dark and narrow.

The tasks really run. The day of traffic behind the overview's chart is made up.
"""

import argparse
import math
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

from appliance.cli.host import setup_django
from tests.console.browser import Visitor, chromium
from tests.console.scene import staged
from tests.system.appliance import Appliance

README_PICTURES = Path(__file__).parents[2] / "docs" / "images"
WINDOW = {"width": 1280, "height": 860}
LOOKS = {"light": ("light", 1280), "dark": ("dark", 1280), "narrow": ("light", 400)}
ALLOWED = ("mirror.corp.example", "git.corp.example", "api.docs.corp.example")
DENIED = ("cdn.fonts.example", "updates.vendor.example", "forum.example", "paste.example", "files.share.example")
MORE_TASKS = ("python3 -m compileall -q .", "git --version && node --version", "test -f report.csv", "ls -la")


def make_up_a_day(layout):
    setup_django(layout)
    from appliance.audit import chain

    chance, now = random.Random(4), datetime.now(UTC)
    request = {"kind": "egress.request", "actor": "review-bot", "profile": "coding", "method": "GET"}
    request |= {"scheme": "https", "port": 443, "path": "/"}
    for hours in range(23, -1, -1):
        busy = int(70 + 330 * math.sin(hours / 26 * math.pi) ** 4 + chance.randrange(90))
        allowed = [{**request, "host": host, "verdict": "allowed"} for host in chance.choices(ALLOWED, k=busy)]
        refused = chance.choices(DENIED, (16, 9, 5, 2, 1), k=chance.randrange(busy // 16) + 60 * (hours == 6))
        denied = [{**request, "host": host, "verdict": "denied", "reason": "not_allowed"} for host in refused]
        chain.append(allowed + denied, now - timedelta(hours=hours))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER")
    everything = parser.parse_args().all
    with Appliance() as appliance:
        make_up_a_day(appliance.layout)
        with staged(appliance) as scene, chromium() as browser:
            for command in MORE_TASKS:
                scene.agent.run(command)
            with Visitor(browser, appliance.url, "admin", appliance.password, viewport=WINDOW) as admin:
                for name, address in scene.pages().items():
                    if everything:
                        admin.open(address)
                        shoot_every_look(admin.page, everything, name)
                    elif name in ("overview", "task"):
                        admin.open(address)
                        admin.page.screenshot(path=README_PICTURES / f"{name}.png")


def shoot_every_look(page, folder, name):
    for look, (scheme, width) in LOOKS.items():
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 720})
        page.screenshot(path=folder / f"{name}-{look}.png", full_page=True)


if __name__ == "__main__":
    main()
