"""`oomless report`, and its page in a real browser."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import JOBS, call, explain, fit, run, script, wait_for
from playwright.sync_api import sync_playwright

RELEASED = Path(__file__).parent / "records" / "leak-v1.jsonl"
LOG = Path(__file__).parent / "logs" / "13.log"
MIB = 1 << 20
HOSTILE = (
    "\"'></title></style><img src=x onerror=document.title=1><script>document.title=2</script>"
)


@pytest.fixture(scope="module")
def browser(request):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        is_strict = request.config.getoption("--require-root")
        (pytest.fail if is_strict else pytest.skip)("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser):
    """Opens a record's page. No page may ask for anything, or break its own policy."""
    pages, asked = [], []

    def open_page(source, **options):
        written = call("oomless", "report", source, "-o", "page.html")
        assert written.returncode == 0, written.stderr
        page, address = browser.new_page(**options), Path("page.html").absolute().as_uri()
        page.on("request", lambda request: request.url == address or asked.append(request.url))
        page.on("console", lambda message: asked.append(message.text))
        page.goto(address)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert asked == []


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def readout(plot, across):
    """What appears when the pointer is this share of the way across a chart."""
    box = plot.bounding_box()
    plot.hover(position={"x": box["width"] * across, "y": box["height"] / 2})
    shown = "it => getComputedStyle(it.querySelector(':hover[data-tip]'), '::after').content"
    return plot.evaluate(shown)


def write_record(events, **header):
    lines = map(json.dumps, [{"oomless_record": 1, **header}, *events])
    Path("made.jsonl").write_text("\n".join(lines) + "\n")
    return "made.jsonl"


def test_the_released_record_gives_its_verdict_and_its_limit_in_light_and_dark(show):
    finding, shades = explain(RELEASED)["findings"][0], []
    for scheme, width in (("light", 1200), ("dark", 360)):
        page = show(RELEASED, color_scheme=scheme, viewport={"width": width, "height": 800})
        assert page.inner_text("h1").lower() == finding["summary"].lower()
        assert finding["location"]["code"] in page.inner_text(".verdict")
        assert "limit, 2.0 GiB" in section(page, "ulimit -d").inner_text()
        assert "history" in section(page, "Variables that grew").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == width
        red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
        shades.append([page.evaluate(red, name) > 128 for name in ("backgroundColor", "color")])
    assert shades == [[True, False], [False, True]]


def test_the_jobs_text_stays_text_and_the_page_may_load_nothing(show, browser):
    where = {"file": HOSTILE, "line": 1, "code": HOSTILE + "\x1b[2J\u202e"}
    holder = {"name": HOSTILE, "holds": HOSTILE, "graph": True, "rises": 3, "location": where}
    finding = explain(RELEASED)["findings"][0]
    finding |= {"summary": HOSTILE, "evidence": [HOSTILE], "fixes": [f"`{HOSTILE}`"]}
    death = {"exit_code": 1, "steps": 1, "seconds": 1, "finding": finding | {"location": where}}
    restarts = {"count": 1, "latest": [death | {"checkpoint": HOSTILE, "remedy": HOSTILE}]}
    events = [{"process": {"pid": 1, "holders": [holder]}}, {"restarts": restarts}]
    record = write_record(events, host=HOSTILE, started=HOSTILE, command=[HOSTILE])
    Path("job.log").write_text(
        f'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: {HOSTILE}\n'
    )
    for source, least in ((record, 14), ("job.log", 1)):
        page = show(source)
        assert page.locator("img, script, [onerror]").count() == 0
        assert page.inner_text("body").count(HOSTILE) >= least
        assert not {"\x1b", "\u202e"} & set(page.content())
    unwatched = browser.new_page()
    unwatched.goto(page.url)
    refusal = """() => new Promise(done => {
        document.addEventListener('securitypolicyviolation', it => done(it.effectiveDirective));
        Object.assign(new Image(), {onload: () => done('loaded'), src: 'picture.svg'});
    })"""
    Path("picture.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    assert unwatched.evaluate(refusal) == "img-src"


def test_spikes_in_a_million_steps_are_drawn_and_can_be_read(show):
    spikes = {123_457: 700, 777_777: 900}
    point = '{"seconds":%d,"step":%d,"held":%d,"peak":%d,"is_floor":true,"capacity":1073741824}'
    # As many readings as pacing leaves of a million short steps.
    steps = sorted([*range(20, 1_000_001, 20), *spikes])
    points = [
        point % (step // 100, step, 100 * MIB, spikes.get(step, 200 + step % 47) * MIB)
        for step in steps
    ]
    last = {"seconds": 10_000, "steps": 1_000_000, "processes": 1}
    record = write_record([{"process": {"pid": 1, "steps": 1_000_000}}, {"sample": last}])
    with open(record, "a") as file:
        for start in range(0, len(points), 1000):
            print('{"timeline":{"pid":1,"gpu":[', ",".join(points[start:][:1000]), "]}}", file=file)
    plots = section(show(record), "GPU memory").locator(".plot").all()
    assert len(plots) == 2 and Path("page.html").stat().st_size < 200_000
    for plot in plots:
        curve = plot.locator("path.peak:not(.under)").get_attribute("d")
        corners = [[*map(int, corner.split())] for corner in curve[1:].split("L")]
        assert [x for x, y in corners if y < 500] == [123, 778]
        for step, size in spikes.items():
            shown = readout(plot, step / 1e6)
            assert f"step {step:,}" in shown and f"peak: {size} MiB" in shown


def test_each_of_64_ranks_has_its_row_and_its_charts(show):
    events = [{"sample": {"seconds": 9, "steps": 9, "processes": 64}}]
    for rank in range(64):
        gpu = [{"seconds": n, "step": n, "peak": (100 + rank) * MIB} for n in range(1, 10)]
        events.append({"process": {"pid": 900 - rank, "rank": rank, "steps": 9}})
        events.append({"timeline": {"pid": 900 - rank, "gpu": gpu}})
    page = show(write_record(events))
    assert page.locator(".who b").all_inner_texts() == [f"rank {rank}" for rank in range(64)]
    assert section(page, "GPU memory of rank 63").count() == 1
    row = page.locator(".process").nth(7)
    row.locator("summary").click()
    assert "107 MiB" in readout(row.locator(".plot").first, 0.5)


@pytest.mark.rehearsal
def test_a_spill_is_marked_with_its_batch_and_the_rehearsals_figures(show):
    options = ["--overflow", "8GiB", "--steps", 99]
    result = fit("python", JOBS / "one_long_batch.py", "alone", gpu="3GiB", options=options)
    assert result.process.stderr.endswith("More: oomless report\n")
    page = show(result.report["record"])
    assert "only by spilling" in page.inner_text("h1")
    assert section(page, "GPU memory").locator("g.spill").count() == 2
    assert "[8, 10240, 1]" in page.get_attribute(".dot.spill", "data-tip")
    assert "[8, 10240, 1]" in section(page, "Spills").inner_text()
    assert "one_long_batch.py" in section(page, "Largest allocations").inner_text()
    assert "optimizer state" in section(page, "It needs").inner_text()


def test_a_running_job_is_drawn_with_the_attempt_before_it(show):
    job = script("""
        import os, sys, time
        if not os.path.exists("died"):
            open("died", "w").close()
            held = b"x" * (200 << 20)
            time.sleep(1)
            raise MemoryError
        sys.stdin.read()
    """)
    record = Path("run.jsonl")
    command = ["oomless", "run", "--restarts", "1", "--record", record, "--", "python", job]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        wait_for(
            lambda: record.exists() and "sample" in record.read_text().partition("outlines")[2]
        )
        page = show(record)
    assert page.text_content(".state") == "Still running"
    assert "ran the command again" in section(page, "Restarts").inner_text()
    host = section(page, "Host memory")
    assert host.locator("g.restart").text_content() == "restart 1"
    assert host.locator("path.peak.under").count() == 2
    tips = host.locator(".strip").evaluate_all("all => all.map(it => it.dataset.tip)")
    assert max(float(tip.split()[-2]) for tip in tips if tip.endswith("MiB")) >= 200


def test_a_record_that_is_cut_off_anywhere_or_absurd_still_gives_a_page():
    whole = RELEASED.read_bytes()
    most = (1 << 64) - 1
    point = {"seconds": 1e308, "step": most, "held": most, "peak": most, "capacity": 0}
    pairs = [{"step": most, "bytes": size, "peak": most} for size in (0, most)]
    absurd = [
        {"process": {"pid": 1, "steps": most}},
        {"timeline": {"pid": 1, "gpu": [point, {"seconds": -1e308}], "pairs": pairs}},
        {"sample": {"seconds": 1e308, "processes": 1, "memory": most}},
    ]
    cut = [whole[:end] for end in range(whole.index(b"\n"), len(whole), 1999)]
    for record in [*cut, Path(write_record(absurd)).read_bytes()]:
        result = call("oomless", "report", "-", "-o", "-", input=record, text=False)
        assert result.returncode == 0, result.stderr
        assert result.stdout.endswith(b"</html>") and b"NaN" not in result.stdout


def test_it_draws_the_newest_run_and_gives_the_same_json_as_explain():
    assert "no run has been recorded" in call("oomless", "report", input="").stderr
    newest = run("sh", "-c", "exit 5").report
    result = call("oomless", "report", "--json", "-", input="")
    assert json.loads(result.stdout) == newest
    (page,) = Path().glob("*.html")
    assert page.name in result.stderr and Path(newest["record"]).stem in page.name


def test_it_never_writes_over_its_input_and_says_why_it_cannot_write():
    shutil.copy(LOG, "job.log")
    os.link("job.log", "linked.html")
    for options, why in (
        (["-o", "./job.log"], "is the input"),
        (["-o", "linked.html"], "is the input"),
        (["--json", "job.log"], "is the input"),
        (["-o", "out", "--json", "out"], "give each its own"),
        (["-o", "missing/page.html"], "cannot write missing/page.html"),
    ):
        result = call("oomless", "report", "job.log", *options)
        assert (result.returncode, why in result.stderr) == (2, True), result.stderr
    with open("job.log") as piped:
        assert call("oomless", "report", "-", "-o", "job.log", stdin=piped).returncode == 2
    assert Path("job.log").read_bytes() == LOG.read_bytes()
