"""The page in headless Chromium, which can resolve no host. A script of the test's acts as the user."""

import html
import json
import os
import re
import runpy
import shutil
import subprocess

import pytest

import kernellang as kl
from kernellang.profiling.units import duration
from tests.profiling.subjects import double, halves

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.torch, pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")]

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *("--window-size=1240,900", "--virtual-time-budget=5000"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
BEFORE = """<script>const problems = [];
for (const kind of ["error", "securitypolicyviolation"]) addEventListener(kind, e => problems.push(e.message ?? kind));
</script>"""
AFTER = """<script>(async () => {
const canvas = document.querySelector("canvas"), all = selector => [...document.querySelectorAll(selector)];
const pause = () => new Promise(done => setTimeout(done, 500));
const act = (kind, x, y = 30) => { const box = canvas.getBoundingClientRect();
  canvas.dispatchEvent(new PointerEvent(kind, {clientX: box.left + x, clientY: box.top + y})); };
const inked = () => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
  .filter((value, i, data) => i % 4 == 3 && value == 255 && data[i - 1] > 180 && data[i - 3] < 100).length;
const result = await (async () => { SCRIPT })().catch(error => problems.push(String(error)));
const loaded = performance.getEntriesByType("resource").map(each => each.name);
document.body.replaceChildren(Object.assign(document.createElement("output"),
  {textContent: JSON.stringify({result, problems: [...problems, ...loaded]})}));
})()</script>"""


def in_browser(shown, folder, script):
    """What the script returns, if the page raised no error and tried to load nothing."""
    shown.save(page := folder / "page.html")
    text = page.read_text("utf-8").replace("<title>", BEFORE + "<title>", 1)
    page.write_text(text.replace("</body>", AFTER.replace("SCRIPT", script) + "</body>"), "utf-8")
    command = [BROWSER, *FLAGS, f"--user-data-dir={folder / 'browser'}", "--dump-dom", page.as_uri()]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    answer = json.loads(html.unescape(re.search("<output>(.*)</output>", output, re.DOTALL)[1]))
    assert not answer["problems"]
    return answer["result"]


USE = """
const seen = {inked: inked(), whole: canvas.dataset.shown, headings: all("h2, figcaption").map(e => e.textContent)};
search: for (let y = 30; y < canvas.clientHeight; y += 24) for (let x = 1100; x > 200; x -= 2) {
  act("pointermove", x, y);
  if (!tip.hidden) { seen.tip = tip.textContent; act("click", x, y); break search; }
}
await pause();
seen.chosen = all(".chosen").map(row => row.dataset.line);
act("pointerdown", 400); act("pointermove", 600); act("pointerup", 600);
seen.zoomed = canvas.dataset.shown;
act("dblclick", 400);
return {...seen, back: canvas.dataset.shown, overflows: document.documentElement.scrollWidth > innerWidth};
"""
OWN = {"trn1": ["SBUF"], "spatial": ["Layout of", "supply voltage"], "pim": ["Bank layout", "Commands"]}


def test_each_machines_page_draws_zooms_and_leads_to_the_source(tmp_path, profile):
    seen = in_browser(profile, tmp_path, USE)
    for heading in ("Timeline", "Roofline", "Source", *OWN[profile.target]):
        assert any(each.startswith(heading) for each in seen["headings"]), heading
    assert seen["inked"] > 1000 and not seen["overflows"]
    assert seen["chosen"] == seen["tip"].splitlines()[-1:]
    whole, zoomed, back = ([*map(float, seen[key].split())] for key in ("whole", "zoomed", "back"))
    assert whole == back == [0, profile.seconds] and 0 < zoomed[0] < zoomed[1] < 0.6 * profile.seconds


def test_a_page_of_several_machines_draws_each_when_it_is_opened(tmp_path, profiles):
    script = """all("details.machine").forEach(each => each.open = true); await pause();
    return [all(".machines td:first-child").map(e => e.textContent),
    all(".timeline:not(.path, .banks) canvas[data-shown]").length]"""
    assert in_browser(profiles, tmp_path, script) == [list(profiles), len(profiles)]


def test_path_and_banks_zoom_together_and_a_holder_leads_to_its_line(tmp_path, profiles):
    script = """act("pointerdown", 400); act("pointermove", 600); act("pointerup", 600);
    all(".holders tr")[0].click(); await pause();
    const texts = selector => all(selector).map(e => e.textContent);
    return {shown: all("canvas").map(e => e.dataset.shown), chosen: texts(".chosen .code"),
    tiles: texts(".banks .legend"), first: texts("h2")[0], busy: texts(".busy td"), steps: texts(".steps .resource")}"""
    profile = profiles["trn1"]
    seen = in_browser(profile, tmp_path, script)
    assert len(seen["shown"]) == 3 and len({*seen["shown"]}) == 1 and float(seen["shown"][0].split()[0]) > 0
    assert seen["first"].startswith(f"What holds the {profile.limit}") and "nl.load" in seen["chosen"][0]
    assert seen["tiles"] == ["total"] and profile.limit in seen["steps"]
    assert any(each.startswith(duration(profile.without[profile.limit])) for each in seen["busy"])


MARKUP = "</script></title><!--<img src=x onerror=problems.push(1)>{{ 7*7 }}&amp;'\"é"


@pytest.mark.parametrize("target", ["spatial", "pim"])
def test_source_and_names_appear_as_text(tmp_path, target):
    line = f"    return gemv(w[{MARKUP!r}], x)  # {MARKUP}"
    source = tmp_path / "<i a='\">.py"
    source.write_text(f"from stdlib_kernels import gemv\ndef kernel(w, x):\n{line}\n", "utf-8")
    kernel = runpy.run_path(str(source))["kernel"]
    kernel.__name__ = kernel.__qualname__ = MARKUP
    w, x = halves((128, 128), (128,))
    script = """return {title: document.title, code: all(".code").map(e => e.textContent), drawn: inked(),
    files: all("summary").map(e => e.textContent), added: all("img, i[a]").length}"""
    seen = in_browser(kl.profile(kl.jit(kernel), {MARKUP: w}, x, target=target), tmp_path, script)
    assert seen["title"] == f"{MARKUP} on {target}" and line in seen["code"] and str(source) in seen["files"]
    assert seen["drawn"] and not seen["added"]


def test_two_profiles_side_by_side_show_their_lines_as_text_and_draw_both(tmp_path):
    lines, profiles = [f"return gemv(w, x) # {MARKUP}", f"return gemv(w, x=x) # {MARKUP}"], []
    for number, line in enumerate(lines):
        source = tmp_path / f"<i a='\">{number}.py"
        source.write_text(f"from stdlib_kernels import gemv\ndef kernel(w, x):\n    {line}\n", "utf-8")
        kernel = runpy.run_path(str(source))["kernel"]
        kernel.__name__ = kernel.__qualname__ = MARKUP
        profiles.append(kl.profile(kl.jit(kernel), *halves((128 << number, 128), (128,)), target="trn1"))
    script = """all("details.machine").forEach(each => each.open = true); await pause();
    return {title: document.title, code: all(".old code, .new code").map(e => e.textContent),
    added: all("img, i[a]").length, drawn: all(".machine .banks canvas[data-shown]").length,
    overflows: document.documentElement.scrollWidth > innerWidth}"""
    change = profiles[1].against(profiles[0])
    assert in_browser(change, tmp_path, script) == {
        "title": f"{MARKUP} on trn1, before and after",
        "code": [f"- {lines[0]}", f"+ {lines[1]}"],
        "added": 0,
        "drawn": 2,
        "overflows": False,
    }
    assert all("<img" not in each._repr_html_() for each in (change, *profiles))


def test_the_page_of_200000_instructions_is_small_and_opens(tmp_path):
    whole = kl.target("trn1", exact_instructions=10**6)
    profile = kl.profile(double, *halves((128 * 66_667, 8)), kwargs={"width": 8}, target=whole)
    assert len(profile.timeline.start) > 200_000
    assert in_browser(profile, tmp_path, "return inked()") > 1000
    assert (tmp_path / "page.html").stat().st_size < 10e6
