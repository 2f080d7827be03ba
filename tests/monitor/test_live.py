"""The real commands, watched through a real browser."""

import re

from tests.monitor.records import logged
from tests.support.instrumented import InstrumentedSwarm

HOSTILE = "<script>alert(1)</script>"
TINY_RUN = "--config demo --depth 1 --dim 16 --heads 1 --target_batch_size 64 --total_samples 100000000".split()  # noqa: SIM905
MICRO_BATCH = "--per_device_train_batch_size", 32
POINTS = "Chart.getChart('loss')?.data.datasets.at(-1)?.data.at(-1).x ?? 0"


def test_the_page_follows_a_live_swarm(page, tmp_path, cache_dir):
    from playwright.sync_api import expect

    def wait_for_curve_past(step):
        while page.evaluate(POINTS) <= step:
            for peer in swarm.peers:
                peer.check()
            page.wait_for_timeout(100)

    patience = {"timeout": 120_000}
    with InstrumentedSwarm(tmp_path, [*TINY_RUN, "--cache_dir", cache_dir], pace=0.2) as swarm:
        swarm.start_auxiliary("--evaluation_interval", 10, "--evaluation_samples", 16)
        monitor = swarm.start_monitor()
        page.goto(monitor.wait_for(r"http://127\.0\.0\.1:\d+/")[0])
        expect(page.locator("#peers")).to_contain_text("Auxiliary peer", **patience)
        expect(page.locator("#picture")).to_be_hidden()

        swarm.start_trainer("Ada", *MICRO_BATCH)
        wait_for_curve_past(0)
        wait_for_curve_past(page.evaluate(POINTS))
        expect(page.locator("#picture")).to_be_visible(**patience)
        assert page.locator("#picture").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0

        guest = swarm.start_trainer("guest", *MICRO_BATCH, "--name", HOSTILE)
        expect(page.locator("#peers")).to_contain_text(HOSTILE, **patience)
        expect(page.locator("#contributors")).to_contain_text(HOSTILE, **patience)
        swarm.stop(guest)
        expect(page.locator("#peers")).not_to_contain_text(HOSTILE, **patience)
        assert not re.search(r"/ip4/|12D3Koo", page.request.get(page.url + "api/status").text())

    assert "Traceback" not in monitor.output()
    steps = [line["step"] for line in logged(tmp_path)]
    assert steps == sorted(set(steps))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("#contributors")).to_contain_text(HOSTILE)
