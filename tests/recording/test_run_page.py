import types

import numpy as np

import kernellang as kl
from kernellang.recording import recording as recordings
from tests.profiling.test_page import in_browser, pytestmark  # noqa: F401
from tests.recording.steered import X, double, numbers, repeat

MARKUP = '</script><img src=x onerror="problems.push(1)">'
FOLLOW = """
const links = all(".launches a"), seen = {names: links.map(link => link.textContent), opened: []};
for (const link of links) {
  for (const details of all("details.machine")) details.open = false;
  link.click();
  await pause();
  const [details] = all("details.machine[open]"), drawn = details.querySelector("canvas");
  seen.opened.push([details.querySelector("summary").firstChild.textContent, Boolean(drawn?.dataset.shown)]);
}
return {...seen, text: document.body.textContent, images: all("img").length,
  overflows: document.documentElement.scrollWidth > innerWidth};
"""


def test_each_row_leads_to_its_profile_and_a_user_s_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "MOST_DETAILED", 2)
    named = types.FunctionType(double.func.__code__, double.func.__globals__, MARKUP)
    with kl.target("trn2"), kl.record() as recording:
        recording.title = recording.test = MARKUP
        repeat(X, numbers(20)), double(np.ones((1, 1), np.float32)), kl.jit(named)(X), repeat(X, numbers(20))
    seen = in_browser(recording, tmp_path, FOLLOW)
    assert seen["names"] == ["repeat", "double", MARKUP, "repeat"]
    assert seen["opened"] == [[f"{name} on trn2", name != "double"] for name in seen["names"]]
    assert "as it ran: 20 passes" in seen["text"] and not seen["images"] and not seen["overflows"]
