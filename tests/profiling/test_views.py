import base64
import collections
import functools
import importlib.metadata
import json
import subprocess
import sys

import numpy as np
import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

import kernellang as kl
import kernellang.language as nl
from kernellang.profiling.page import timeline_data
from kernellang.profiling.units import printable, quantity
from tests.profiling.subjects import MACHINES, SMALL, double, halves, product

PACKED = {"length": "<f4", "fill": "u1"}


def slices_in(path):
    """By group and track: name, start and end. Slices of one track must follow each other."""
    packets = Trace.FromString(path.read_bytes()).packet
    tracks = {
        each.track_descriptor.uuid: each.track_descriptor for each in packets if each.HasField("track_descriptor")
    }
    found, begun, latest = collections.defaultdict(lambda: collections.defaultdict(list)), {}, collections.Counter()
    for packet in (each for each in packets if each.HasField("track_event")):
        event, track = packet.track_event, tracks[packet.track_event.track_uuid]
        assert packet.timestamp >= latest[track.uuid]
        latest[track.uuid] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            assert track.uuid not in begun
            begun[track.uuid] = event.name, packet.timestamp
        elif event.type == TrackEvent.TYPE_SLICE_END:
            found[tracks[track.parent_uuid].name][track.name].append((*begun.pop(track.uuid), packet.timestamp))
    assert not begun
    return found


def test_the_trace_keeps_wall_time_and_uploads_apart_from_the_call(tmp_path, profile):
    profile.save(tmp_path / "x.pftrace")
    groups, name = slices_in(tmp_path / "x.pftrace"), profile.target
    call = groups[f"{name}: the call (modelled time)"]
    assert call.pop("call") == [("product", 0, round(profile.seconds * 1e9))]
    shown = filter(None, (profile.timeline, profile.causes.path, profile.psum_banks))
    assert sum(map(len, call.values())) == sum(len(each.start) for each in shown)
    phases = [phase for phase, _, _ in groups[f"{name}: compiler (wall time)"]["phases"]]
    assert phases == ["tracing and checks", f"lowering for {name}", "timing model"]
    uploads = groups[f"{name}: before the call (modelled time)"]["host transfers"]
    assert sum(end - start for _, start, end in uploads) == pytest.approx((profile.load_seconds or 0) * 1e9, abs=1)


def test_transfers_that_overlap_do_not_share_a_track(tmp_path):
    @kl.jit
    def quarters(x):
        out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.ndarray(x.shape, x.dtype)
        for row in range(0, 128, 32):
            kl.isa.dma_copy(tile[row : row + 32], x[row : row + 32])
        nl.store(out, tile)
        return out

    kl.profile(quarters, *halves((128, 4096)), target="trn1").save(tmp_path / "x.pftrace")
    first, second, *_ = slices_in(tmp_path / "x.pftrace")["trn1: the call (modelled time)"]["DMA"]
    assert second[1] < first[2]


def test_json_is_stamped_with_the_version_and_the_machine(tmp_path):
    profile = kl.profile(product, *SMALL, target=kl.target("trn2", tensor_gigahertz=1.5))
    profile.save(tmp_path / "X.JSON")
    saved = json.loads((tmp_path / "X.JSON").read_text())
    assert saved == profile.to_dict() and saved["version"] == importlib.metadata.version("kernellang")
    assert (saved["machine"]["tensor_gigahertz"], saved["seconds"]) == (1.5, profile.seconds)
    assert saved["memory"]["PSUM"]["capacity_bytes"] == 2 << 20 and saved["advice"] and saved["roofline"]["intensity"]


@pytest.mark.parametrize(("name", "code"), [("x.csv", "unsupported"), ("missing/x.html", "bad-file")])
def test_a_bad_path_is_refused_at_the_users_line(tmp_path, profiles, name, code):
    with pytest.raises(kl.KernelError) as caught:
        profiles["trn1"].save(tmp_path / name)
    assert (caught.value.code, caught.value.file) == (code, __file__) and not list(tmp_path.iterdir())


def test_the_table_ends_with_the_advice(profile):
    assert str(profile).endswith("\n".join(profile.advice)) and 1 <= len(profile.advice) <= 2


def test_a_page_takes_only_the_functions_that_ran(tmp_path, profiles):
    profiles.save(tmp_path / "x.html")
    page = (tmp_path / "x.html").read_text()
    assert "def fetch(" in page and "def line_of" not in page and "def double" not in page


def test_a_notebook_shows_names_as_text():
    name = "<b onclick=x>\x1b[2J\udc80"

    def kernel(x):
        return double(x, width=8)

    kernel.__name__ = kernel.__qualname__ = name
    x = np.ones((128, 8), np.float32)
    several = kl.profile(kl.jit(kernel), x, targets=["trn1", "jax"])
    for shown in (several, several["trn1"], kl.compare(kl.jit(kernel), x, reference=lambda x: 3 * x)):
        html = shown._repr_html_().encode().decode()
        assert "&lt;b onclick=x&gt;\\x1b[2J" in html and "<b onclick" not in html and "<table" in html
    assert "MISMATCH" in html and "1024 of 1024 elements are wrong" in html
    assert "\x1b" not in str(several) and "no timing model" in str(several)


def test_all_machines_side_by_side_with_the_cores_clamped(tmp_path):
    (x,), kernel = halves((1024, 128)), functools.partial(double[8], width=128)
    every = kl.profile(kernel, x, targets="all")
    cores = {"pim": 8, "pim-fpga": 4, "spatial": 8, "spatial-stacked": 8, "trn1": 1, "trn2": 2, "trn3": 2}
    assert {name: each.report.cores for name, each in every.items()} == cores
    assert every["trn2"].seconds == kl.profile(double[2], x, kwargs={"width": 128}, target="trn2").seconds
    assert "trn2: The kernel asks for 8 cores, and is launched on the 2" in str(every)
    assert not every["spatial"].notes
    every.save(tmp_path / "x.json")
    assert json.loads((tmp_path / "x.json").read_text())["profiles"]["trn1"] == every["trn1"].to_dict()


def test_unlike_machines_are_compared_with_their_assumptions(profiles):
    for view in (str(profiles), profiles._repr_html_()):
        assert "different assumptions" in view and "of start-up" in view and "assumed host of 20" in view
    assert "assumptions" not in str(kl.profile(double, *halves((128, 2048)), targets=["trn2", "trn3"]))


def test_a_machine_that_refuses_is_recorded_beside_the_others():
    compiled = kl.compile(double[2], *halves((256, 2048)), target="trn2")
    several = kl.profile(compiled, targets=["trn1", "trn2"])
    assert list(several) == ["trn2"] and several.failures["trn1"].code == "too-many-cores"
    assert "refused: too-many-cores" in str(several) and "too-many-cores" in several._repr_html_()
    with pytest.raises(kl.KernelError, match="too-many-cores"):
        kl.profile(compiled, targets="trn1")


@pytest.mark.parametrize("keywords", [{"targets": []}, {"targets": 3}, {"targets": MACHINES, "target": "trn1"}])
def test_bad_targets_are_refused(keywords):
    with pytest.raises(kl.KernelError, match="bad-machine"):
        kl.profile(product, *SMALL, **keywords)


def test_figures_round_into_the_next_prefix():
    assert [quantity(each, "s") for each in (0, 999.7e-6, 1234.0, 1e-10)] == ["0 s", "1 ms", "1230 s", "0.1 ns"]
    assert quantity(3 << 19, "B") == "1.5 MiB" and printable("naïve\n") == "naïve\\n"


def test_the_views_libraries_load_only_on_demand():
    code = "import sys, kernellang; assert not {'jinja2', 'perfetto', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_page_joins_slices_past_its_limit_and_keeps_their_busy_time(profiles):
    def busy(track):
        length, fill = (np.frombuffer(base64.b64decode(track[key]), dtype) for key, dtype in PACKED.items())
        return len(length), length @ (fill / 255)

    whole, joined = (
        np.array([*map(busy, timeline_data(profiles["spatial"].timeline, 1, n)["tracks"])]) for n in (10**6, 100)
    )
    assert joined[:, 0].sum() < 220 < whole[:, 0].sum()
    np.testing.assert_allclose(joined[:, 1], whole[:, 1], rtol=0.15)
