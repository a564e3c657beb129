"""The operator's page in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from phasesplit.core.sampling import SampledToken
from phasesplit.core.step_io import StepOutput
from phasesplit.rpc.credentials import CallerAccess
from tests.support.cluster import Cluster, FixedSplit, eventually
from tests.support.models.checkpoints import EOS, random_prompt

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")


@pytest.fixture
def page():
    expect.set_options(timeout=60_000)
    # No name can be looked up, so the browser's own services reach nothing.
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        page, errors = (
            playwright.chromium.launch(executable_path=CHROMIUM, args=offline).new_page(),
            [],
        )
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors


def test_it_asks_for_the_key_and_shows_a_reply_as_text(tiny, page):
    markup = '<img src=x onerror="document.title=1"><b>é</b>'
    ids, urls = [*(3 + byte for byte in markup.encode()), EOS], []
    page.on("request", lambda request: urls.append(request.url))
    with Cluster(tiny, 0, 0, 1, callers=CallerAccess(("secret",)), speculation=False) as cluster:
        scheduler = cluster.workers["mixed-0"].engine.scheduler
        scheduler.commit = lambda step, _, took_s: type(scheduler).commit(
            scheduler,
            step,
            StepOutput([SampledToken(ids[chunk.next_position]) for chunk in step if chunk.samples]),
            took_s,
        )
        page.goto(cluster.url)
        for key, verdict in (("wrong", "That key is wrong."), ("secret", "Idle.")):
            expect(page.get_by_label("API key")).to_be_visible()
            assert "mixed-0" not in page.content()
            page.get_by_label("API key").fill(key)
            page.get_by_text("Open", exact=True).click()
            expect(page.get_by_role("status")).to_have_text(verdict)
        page.get_by_text("Send", exact=True).click()

        expect(page.locator("#reply")).to_have_text(markup)
        expect(page.locator("#recent tr").nth(1)).to_contain_text("chatok")
        expect(page.locator("#ttft-now")).to_contain_text("s p90")
        assert page.locator("#reply *").count() == 0
        assert all(url.startswith(cluster.url) and "secret" not in url for url in urls)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_it_names_the_phase_that_holds_requests_up(tiny, page, phase):
    with FixedSplit(tiny, kv_cache_tokens=320) as cluster:
        page.goto(cluster.url)
        expect(page.get_by_role("status")).to_have_text("Idle.")
        cluster.gates[f"{phase}-0"].close()
        streams = [cluster.client.stream(random_prompt(60), max_tokens=9) for _ in range(8)]

        expect(page.get_by_role("status")).to_contain_text(f"{phase.title()} is the bottleneck")
        expect(page.locator("#pools")).to_contain_text(f"{phase}-0ready4")
        for stream in streams:
            stream.close()
    expect(page.get_by_role("status")).to_have_text("The router does not answer.")


def test_it_shows_hits_routes_and_a_borrowed_worker(tiny, page):
    with Cluster(
        tiny, policy="adaptive", prefix_cache=True, slo=(0.001, 10), step_tokens=64
    ) as cluster:
        for _ in range(2):
            cluster.client.generate(random_prompt(33), max_tokens=2, ignore_eos=True)
            eventually(cluster.is_idle)
        page.goto(cluster.url)
        expect(page.locator("#pools")).to_contain_text("prefill-0ready0048%")
        expect(page.locator("#recent tr").nth(1)).to_contain_text("oksplit33322")
        for gate in cluster.gates.values():
            gate.close()
        streams = [cluster.client.stream(random_prompt(900, seed), max_tokens=2) for seed in (1, 2)]

        expect(page.locator("#pools")).to_contain_text("decode-0borrowed")
        expect(page.get_by_role("status")).to_contain_text("decode workers are helping")
        expect(page.locator("#splitting")).to_contain_text("were prefilled on decode workers")
        for stream in streams:
            stream.close()
