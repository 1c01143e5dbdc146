"""`data-assets ui`: the real web server and daemon, driven from a real browser."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from data_assets.store import Store, snapshots
from tests.dagster_project import watched
from tests.projects import COMMAND, GPT2, photos, tar_bytes, wait_for

CAPTION = "<img src=x onerror=alert(1)> **bold**"


@contextmanager
def serving(command, folder, log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("wb") as output:
        server = psutil.Popen(
            [*command, "--port", str(port)],
            cwd=folder,
            stdout=output,
            stderr=subprocess.STDOUT,
        )

    def answers():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/server_info", timeout=5).read()

    try:
        wait_for(answers)
        yield port
    finally:
        family = [server, *server.children(recursive=True)]
        server.terminate()
        for process in psutil.wait_procs(family, timeout=5)[1]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def graphql(port, query, **variables):
    body = json.dumps({"query": query, "variables": variables}).encode()
    url, headers = f"http://127.0.0.1:{port}/graphql", {"Content-Type": "application/json"}
    return json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))["data"]


@contextmanager
def ui(workspace):
    with (
        serving([*COMMAND, "ui"], workspace.root, workspace.root / "ui.txt") as port,
        dg.DagsterInstance.from_config(str(workspace.root / ".data-assets")) as instance,
    ):
        yield port, instance


@pytest.fixture
def page(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium or "chromium", args=flags)
        page = browser.new_page(viewport={"width": 1500, "height": 1000})
        page.route(lambda url: not url.startswith("http://127.0.0.1:"), lambda route: route.abort())
        welcome = page.get_by_role("button", name="Skip", exact=True)
        page.add_locator_handler(welcome, lambda button: button.click())
        page.set_default_timeout(120_000)
        expect.set_options(timeout=180_000)
        yield page
        page.screenshot(path=tmp_path / "page.png")
        browser.close()


def test_materialize_all_builds_a_project_that_has_never_run(workspace, page):
    watched.write(workspace, 2, 2, tokens={"tokenizer": GPT2, "input": "meta.caption"})
    workspace.shard("0.tar", photos(range(10)) | {"0000.json": {"caption": CAPTION}})
    with ui(workspace) as (port, _):
        page.goto(f"http://127.0.0.1:{port}/asset-groups")
        page.get_by_role("button", name="Materialize all").click()
        page.get_by_role("dialog").get_by_text("All", exact=True).click()
        page.get_by_role("button", name="Launch backfill").click()
        wait_for(lambda: snapshots.latest(Store(workspace.store), "d"), 300)
        page.goto(f"http://127.0.0.1:{port}/assets/d/splits")
        expect(page.get_by_text(CAPTION)).to_be_visible()
        page.get_by_text("[Show Markdown]").first.click()
        expect(page.get_by_role("dialog").locator("img")).to_have_js_property("naturalWidth", 810)
        page.goto(f"http://127.0.0.1:{port}/runs?view=RUNS")
        expect(page.get_by_text("Success", exact=True)).to_have_count(2)
    assert len(workspace.by_key()) == 20 and len(watched.diary(workspace, "load")) == 2


def test_the_daemon_keeps_a_dataset_fresh_and_cancelling_ends_every_rank(workspace):
    sensor = {"interval_seconds": 1, "settle_seconds": 0}
    watched.write(workspace, 1, 2, {"sensor": sensor, "schedule": "* * * * *"})

    def sensor_has_said(words):
        return any(
            words in (tick.skip_reason or "")
            for state in instance.all_instigator_state()
            if state.instigator_name == "d_changes"
            for tick in instance.get_ticks(state.instigator_origin_id, state.selector_id)
        )

    with ui(workspace) as (port, instance):
        (first,) = wait_for(instance.get_runs, 300)
        assert first.tags["dagster/schedule_name"] == "d_schedule"
        where = {
            "repositoryLocationName": "dagster_project.definitions",
            "repositoryName": "__repository__",
        }
        start = "mutation($s: SensorSelector!) { startSensor(sensorSelector: $s) { __typename } }"
        graphql(port, start, s=where | {"sensorName": "d_changes"})
        wait_for(lambda: sensor_has_said("d is up to date."), 300)
        assert len(instance.get_runs()) == 1 and watched.encoded(workspace) == list(range(10))

        # Two shards arrive at one stroke, and their ranks stall.
        watched.forget(workspace)
        for number in 10, 20:
            workspace.write(f"hold-{number}", "")
            workspace.write(f"incoming/{number}.tar", tar_bytes(photos([number])))
        (workspace.root / "incoming").rename(workspace.root / "data" / "incoming")
        wait_for(lambda: len(watched.diary(workspace, "batch")) == 2, 300)
        running, _ = instance.get_runs()
        cancel = "mutation($id: String!) { terminateRun(runId: $id) { __typename } }"
        graphql(port, cancel, id=running.run_id)
        watched.wait_until_no_rank_is_left(workspace)
        wait_for(lambda: sensor_has_said("was cancelled"))
        assert len(instance.get_runs()) == 2 and len(workspace.by_key()) == 10

        for number in 10, 20:
            (workspace.root / f"hold-{number}").unlink()
        (workspace.root / "data/incoming/20.tar").unlink()
        wait_for(lambda: workspace.inspect()["samples"] == {"train": 11}, 300)
        assert "d_changes" in [run.tags.get("dagster/sensor_name") for run in instance.get_runs()]


def test_dagster_dev_loads_the_checkout(request, tmp_path):
    for name in "workspace.yaml", "dagster.yaml", "datasets.yaml":
        shutil.copy(request.config.rootpath / name, tmp_path)
    command = [sys.executable, "-m", "dagster", "dev", "--host", "127.0.0.1"]
    with serving(command, tmp_path, tmp_path / "dev.txt") as port:
        nodes = graphql(port, "{ assetNodes { assetKey { path } } }")["assetNodes"]
    assert {"assetKey": {"path": ["photos", "latents", "image"]}} in nodes
