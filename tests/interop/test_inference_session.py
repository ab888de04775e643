"""`kl.InferenceSession` against the real ONNX Runtime."""

import inspect
import json
import queue
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import kernellang as kl

PIM, SPATIAL, CPU = "PIMExecutionProvider", "SpatialExecutionProvider", "CPUExecutionProvider"
W = np.random.default_rng(0).normal(0, 0.25, (16, 16)).astype(np.float32)


def model(text, opset=21):
    """Nodes are named for their results, and `w` is a weight."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3]>'
    proto = onnx.parser.parse_model(f"{header} model {text}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def rows(count):
    return np.random.default_rng(count).normal(size=(count, 16)).astype(np.float32)


def assert_close(got, wanted, tolerance):
    assert type(got) is type(wanted)
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(wanted, dict):
        assert got == pytest.approx(wanted, abs=tolerance)
    elif wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def agrees(session, proto, feeds, outputs=None, tolerance=3e-2):
    """Gives the nodes that ONNX Runtime ran."""
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(outputs, feeds)
    assert_close(session.run(outputs, feeds), wanted, tolerance)
    return {each.node for each in session.placement if each.provider == CPU}


LAYER = model("(float[batch, 16] x) => (float[batch, 16] y, float[batch, 16] h) { h = MatMul(x, w) y = Relu(h) }")
MIXED = model("""(float[batch, 16] x) => (float[batch, 16] y) {
    a = MatMul(x, w)  foreign = com.microsoft.FastGelu(a)  b = MatMul(foreign, w)  y = Add(a, b) }""")


def test_a_session_describes_itself_as_onnx_runtime_does():
    ours, theirs = kl.InferenceSession(LAYER), onnxruntime.InferenceSession(LAYER.SerializeToString())
    assert list(map(str, ours.get_inputs() + ours.get_outputs())) == list(
        map(str, theirs.get_inputs() + theirs.get_outputs())
    )
    assert ours.get_providers() == [PIM, CPU]
    with kl.target("spatial"):
        assert kl.InferenceSession(LAYER).get_providers() == [SPATIAL, CPU]


def test_each_run_may_have_a_new_shape_and_a_known_one_is_not_compiled_again():
    session, programs = kl.InferenceSession(LAYER, providers=["AiMExecutionProvider"]), []
    for batch in (1, 3, 1):
        assert not agrees(session, LAYER, {"x": rows(batch)})
        assert session.profile().device_multiply_adds == batch * W.size
        programs += session.report.programs
    assert programs[0] is programs[2] is not programs[1]
    assert not agrees(session, LAYER, {"x": rows(2).tolist()}, ["h"])
    assert [(each.node, each.where) for each in session.placement] == [("h", "device")]
    agrees(session, LAYER, {"x": rows(0)})


@pytest.mark.parametrize(("provider", "tolerance"), [(PIM, 3e-2), (SPATIAL, 1e-4)])
def test_an_operator_that_we_lack_runs_in_onnx_runtime_and_is_told_once(provider, tolerance, caplog):
    session = kl.InferenceSession(MIXED, providers=[provider, CPU])
    for _ in range(2):
        assert agrees(session, MIXED, {"x": rows(2)}, tolerance=tolerance) == {"foreign"}
    assert {"a", "b"} <= {each.node for each in session.placement if each.where == "device"}
    assert len(caplog.records) == 1 and "no rule for the operator FastGelu" in caplog.text
    assert "FastGelu" in str(session.report) and "not included: the 1 part" in str(session.report)
    assert session.profile().cycles == sum(kl.profile(each).cycles for each in session.report.programs) > 0


LEFT = {
    "subgraph": (
        """(float[n, 16] x, bool c) => (float[n, 16] y) { h = MatMul(x, w)
        choice = If(c) <then_branch = a () => (float[n, 16] p) { p = MatMul(h, w) },
                        else_branch = b () => (float[n, 16] q) { q = Neg(x) }>
        y = Relu(choice) }""",
        {"c": np.array(True)},
        {"choice"},
    ),
    "strings": (
        """(float[n, 16] x, string[n] s) => (float[n, 16] y, string[n] twice) {
        twice = StringConcat(s, s)  numbers = Cast<to = 1>(s)  one = Constant<value_ints = [1]>()
        column = Unsqueeze(numbers, one)  h = MatMul(x, w)  y = Add(h, column) }""",
        {"s": np.array(["1", "2.5", "3"])},
        {"twice", "numbers"},
    ),
    "sequence": (
        """(float[n, 16] x) => (seq(float[n, 16]) longer) {
        both = SequenceConstruct(x, x)  zero = Constant<value_int = 0>()  first = SequenceAt(both, zero)
        h = MatMul(first, w)  longer = SequenceInsert(both, h) }""",
        {},
        {"both", "first", "longer"},
    ),
    "map": (
        """(float[n, 16] x) => (seq(map(int64, float)) y) { h = MatMul(x, w)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]>(h) }""",
        {},
        {"y"},
    ),
    "float64": (
        """(float[n, 16] x, double[1] d) => (double[n, 16] y) {
        h = MatMul(x, w)  wide = Cast<to = 11>(h)  y = Add(wide, d) }""",
        {"d": np.array([1e100])},
        {"wide", "y"},
    ),
    "large integer": (
        "(float[n, 16] x, int64[1] i) => (float[n, 16] h, int64[1] y) { h = MatMul(x, w)  y = Neg(i) }",
        {"i": np.array([1 << 40])},
        {"y"},
    ),
    "large product": (
        """(float[n, 16] x, int64[1] i) => (float[n, 16] h, int64[1] y) {
        h = MatMul(x, w)  square = Mul(i, i)  y = Neg(square) }""",
        {"i": np.array([1 << 20])},
        {"square", "y"},
    ),
    "large constant": (
        """(float[n, 16] x, int64[1] i) => (float[n, 16] h, int64[1] y) {
        h = MatMul(x, w)  k = Constant<value_ints = [1099511627776]>()  y = Add(i, k) }""",
        {"i": np.array([1])},
        {"y"},
    ),
}


@pytest.mark.parametrize("case", LEFT)
def test_only_what_the_device_cannot_hold_is_left_to_onnx_runtime(case):
    text, feeds, left = LEFT[case]
    session = kl.InferenceSession(proto := model(text))
    assert agrees(session, proto, {"x": rows(3), **feeds}) == left
    assert all(each.reason for each in session.placement if each.provider == CPU)
    assert ("h", "device") in [(each.node, each.where) for each in session.placement]


def test_an_operator_that_only_onnx_runtime_has_in_this_opset_is_left_to_it():
    text = "(float[2, 16] x, float[16] g) => (float[2, 16] y) { h = MatMul(x, w)  y = LayerNormalization(h, g) }"
    proto = model(text, opset=11)
    assert agrees(kl.InferenceSession(proto), proto, {"x": rows(2), "g": W[0]}) == {"y"}


def test_shapes_that_follow_from_data_may_change_from_run_to_run():
    proto = model("""(float[4, 16] x, bool[4] keep, int64[2] shape) => (float[a, b] y) {
        kept = Compress<axis = 0>(x, keep)  h = MatMul(kept, w)  y = Reshape(h, shape) }""")
    session = kl.InferenceSession(proto)
    for keep, shape in (([1, 0, 1, 0], [-1, 8]), ([1, 1, 1, 0], [-1, 8]), ([0, 1, 1, 0], [-1, 4])):
        assert agrees(session, proto, {"x": rows(4), "keep": np.array(keep, bool), "shape": np.array(shape)}) == {
            "kept"
        }


def test_a_nan_that_the_spatial_chip_refuses_moves_only_that_run():
    session, x = kl.InferenceSession(LAYER, providers=[SPATIAL]), rows(2)
    assert agrees(session, LAYER, {"x": np.where(x > 1, np.nan, x)}, ["h"]) == {"h"}
    assert "NaN" in session.placement[0].reason
    assert not agrees(session, LAYER, {"x": x}, ["h"])


def test_weights_and_inputs_may_be_outputs_and_a_default_may_be_overridden():
    proto = model("(float[2, 16] x, float[16, 16] w) => (float[2, 16] y, float[16, 16] w) { y = MatMul(x, w) }")
    session = kl.InferenceSession(proto)
    for feeds in ({}, {"w": -W}, {}):
        assert not agrees(session, proto, {"x": rows(2), **feeds})


def test_a_weight_that_the_options_replace_reaches_the_device():
    options, replaced = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(-W)
    options.add_initializer("w", replaced)
    session = kl.InferenceSession(LAYER, options)
    assert_close(session.run(["h"], {"x": rows(1)}), [rows(1) @ -W], 3e-2)
    assert session.placement[0].where == "device"


def test_a_model_may_be_bytes_or_a_path_with_external_data(tmp_path):
    onnx.save(
        onnx.load_from_string(LAYER.SerializeToString()),
        path := tmp_path / "m.onnx",
        save_as_external_data=True,
        location="data",
        size_threshold=0,
    )
    for source in (path, str(path), LAYER.SerializeToString()):
        assert not agrees(kl.InferenceSession(source), LAYER, {"x": rows(1)})
    (tmp_path / "data").unlink()
    with pytest.raises(kl.KernelError, match=r"external-data file .* is missing"):
        kl.InferenceSession(path)


def test_a_file_that_only_onnx_runtime_reads_runs_there_whole(tmp_path, caplog):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    kl.InferenceSession(MIXED, options).run(None, {"x": rows(1)})
    assert agrees(kl.InferenceSession(tmp_path / "m.ort"), MIXED, {"x": rows(1)}) == {"the whole model"}
    assert "cannot be read as ONNX" in caplog.text


def test_a_providers_options_choose_its_machine():
    session = kl.InferenceSession(LAYER, providers=[(PIM, {"channels": "4", "refresh": "False", "precision": "16"})])
    assert not agrees(session, LAYER, {"x": rows(1)})
    assert session.report.programs[0].target == kl.target("pim", channels=4, refresh=False)
    session.set_providers([CPU])
    assert agrees(session, LAYER, {"x": rows(1)}, tolerance=0) and session.get_providers() == [CPU]


@pytest.mark.parametrize(
    ("source", "providers", "code"),
    [
        (LAYER, ["PimProvider"], "bad-option"),
        (LAYER, [(PIM, {"precision": 8})], "bad-option"),
        (LAYER, [(PIM, {"chanels": 4})], "bad-machine"),
        (LAYER, [(PIM, {"target": "trn3"})], "bad-machine"),
        ("missing.onnx", None, "bad-file"),
        (b"not a model", None, "bad-file"),
        (3, None, "bad-argument"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_or_provider_is_refused_at_the_users_line(source, providers, code):
    with pytest.raises(kl.KernelError) as caught:
        kl.InferenceSession(source, providers=providers)
    assert (caught.value.code, caught.value.file) in ((code, __file__), ("bad-file", source))


@pytest.mark.parametrize(
    ("outputs", "feeds"),
    [
        (None, {}),
        (None, {"x": rows(1).astype(np.float64)}),
        (None, {"x": rows(1)[0]}),
        (None, {"x": rows(1)[:, :8]}),
        (None, {"x": rows(1), "z": rows(1)}),
        (["z"], {"x": rows(1)}),
    ],
)
def test_a_bad_run_raises_onnx_runtimes_own_error(outputs, feeds):
    with pytest.raises((ValueError, InvalidArgument)) as theirs:
        onnxruntime.InferenceSession(LAYER.SerializeToString()).run(outputs, feeds)
    with pytest.raises(theirs.type) as ours:
        kl.InferenceSession(LAYER).run(outputs, feeds)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.torch
def test_minilm_runs_wholly_on_the_pim_for_sentences_of_any_length():
    from benchmarks import networks  # it imports torch

    ours, theirs = kl.InferenceSession(networks.minilm_path()), onnxruntime.InferenceSession(networks.minilm_path())
    for tokens in (16, 24):
        feeds = networks.minilm_inputs(networks.SENTENCES[0], tokens)
        got, wanted = (session.run(None, feeds)[0][0] for session in (ours, theirs))
        cosines = (got * wanted).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert cosines.min() > 0.999
        assert {each.provider for each in ours.placement} == {PIM} and not ours.profile().host_multiply_adds


@pytest.mark.parametrize(("provider", "loads_vectors"), [(PIM, False), (SPATIAL, True)])
def test_the_profile_has_the_loading_of_inputs_and_not_of_weights(provider, loads_vectors):
    session = kl.InferenceSession(LAYER, providers=[provider])
    session.run(None, {"x": rows(1)})
    whole, program = session.profile(), session.report.programs[0].profile()
    assert ("loading of inputs" in str(whole)) == loads_vectors
    assert program.seconds <= whole.seconds < program.seconds + program.load_seconds
    session = kl.InferenceSession(model("(float[16, 16] x) => (y) { y = MatMul(x, x) }"), providers=[provider])
    session.run(None, {"x": rows(16)})
    whole, program = session.profile(), session.report.programs[0].profile()
    assert whole.seconds > program.seconds if loads_vectors else whole.written_bytes == program.written_bytes > 0


def test_no_two_results_share_their_memory():
    results = kl.InferenceSession(LAYER).run(["y", "y"], {"x": rows(1)})
    assert not np.shares_memory(*results)


@pytest.mark.parametrize("indices", [[1, 18], [[0, 1], [1, 2]]])
def test_a_sparse_weight_reaches_the_device(indices):
    proto, tensor = model("(float[2, 16] x) => (float[2, 16] y) { y = Add(x, s) }"), onnx.numpy_helper.from_array
    sparse = onnx.helper.make_sparse_tensor(tensor(np.float32([3, 4]), "s"), tensor(np.int64(indices)), [2, 16])
    proto.graph.sparse_initializer.append(sparse)
    assert agrees(kl.InferenceSession(proto), proto, {"x": rows(2)}) == set()


def test_the_session_has_the_methods_and_parameters_of_onnx_runtimes():
    for name, theirs in inspect.getmembers(onnxruntime.InferenceSession, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            ours = [*inspect.signature(getattr(kl.InferenceSession, name)).parameters]
            assert ours in ([*inspect.signature(theirs).parameters], ["session", "args", "kwargs"]), name


def test_the_constructors_keywords_reach_onnx_runtime(tmp_path, caplog):
    proto = model("(float[16, 16] x) => (float[16, 16] y) { folded = Neg(w)  y = Add(x, folded) }")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    kl.InferenceSession(path_or_bytes=proto, sess_options=options, disabled_optimizers=["ConstantFolding"], provider=1)
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["Neg", "Add"]
    assert "no keyword provider" in caplog.text


def test_a_run_stops_when_it_is_told_to_terminate_before_or_between_pieces(monkeypatch):
    session, options = kl.InferenceSession(MIXED), onnxruntime.RunOptions()
    session.run(None, {"x": rows(1)}, options)
    assert len(session.report.programs) == 2
    monkeypatch.setattr(type(session.report), "add", lambda *_: setattr(options, "terminate", True))
    for _ in range(2):
        with pytest.raises(Fail, match="terminate flag"):
            session.run(None, {"x": rows(1)}, options)


def test_a_lora_adapter_reaches_the_device_for_the_runs_that_name_it(tmp_path):
    proto = model("(float[2, 16] x, float[16, n] w) => (float[2, n] y) { y = MatMul(x, w) }")
    stored, adapter, options = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
    stored.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(-W[:, :4].copy())})
    stored.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    session = kl.InferenceSession(proto)
    for given, weight in ((options, -W[:, :4]), (onnxruntime.RunOptions(), W), (None, W)):
        assert_close(session.run(None, {"x": rows(2)}, given), [rows(2) @ weight], 3e-2)
        assert [each.where for each in session.placement] == ["device"]
    with pytest.raises(InvalidArgument):
        kl.InferenceSession(LAYER).run(None, {"x": rows(2)}, options)


def test_without_fallback_a_run_that_the_target_refuses_is_an_error():
    session, x = kl.InferenceSession(MIXED, providers=[SPATIAL], enable_fallback=0), rows(2)
    assert agrees(session, MIXED, {"x": x}) == {"foreign"}
    with pytest.raises(kl.KernelError, match=r"failed on spatial.*NaN"):
        session.run(None, {"x": x * np.nan})
    session.enable_fallback()
    assert "a" in agrees(session, MIXED, {"x": x * np.nan})


def test_the_other_ways_to_run_use_the_device_or_are_refused():
    session, wanted, replies = kl.InferenceSession(LAYER), [rows(1) @ W], queue.Queue()
    results = session.run_with_ort_values(["h"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(rows(1))})
    assert_close([each.numpy() for each in results], wanted, 3e-2)
    assert session.placement[0].where == "device"
    session.run_async(["h"], {"x": rows(1)}, lambda *reply: replies.put(reply), "mine")
    results, data, error = replies.get()
    assert_close(results, wanted, 3e-2)
    assert (data, error, session.placement[0].where) == ("mine", "", "device")
    session.run_async(["z"], {"x": rows(1)}, lambda *reply: replies.put(reply), None)
    assert "Invalid output name" in replies.get()[2]
    for name in ("io_binding", "get_provider_graph_assignment_info"):
        with pytest.raises(kl.KernelError, match=f"has no {name}"):
            getattr(session, name)()


def test_profiling_writes_one_file_which_has_each_run(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    session = kl.InferenceSession(MIXED, options)
    session.run(None, {"x": rows(1)})
    file = Path(session.end_profiling())
    (run,) = (event for event in json.loads(file.read_text()) if event["name"] == "model_run")
    assert run["args"]["providers"]["a"] == PIM and run["args"]["modelled_seconds"] == session.profile().seconds
    del session
    assert [*tmp_path.iterdir()] == [file] and options.enable_profiling


def test_a_constant_that_the_options_replace_reaches_the_device():
    proto = model("(float[2] x) => (float[2] y) { k = Constant<value = float[2] {1, 2}>()  y = Add(x, k) }")
    options, replaced = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([5, 6]))
    options.add_initializer("k", replaced)
    feeds, session = {"x": np.float32([1, 1])}, kl.InferenceSession(proto, options)
    wanted = onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)
    assert_close(session.run(None, feeds), wanted, 0)
    assert [each.provider for each in session.placement] == [PIM]


def test_external_data_comes_from_the_folder_that_the_options_name(tmp_path, monkeypatch):
    proto, options = onnx.load_from_string(LAYER.SerializeToString()), onnxruntime.SessionOptions()
    (tmp_path / "named").mkdir()
    onnx.save(proto, tmp_path / "named/m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "data").write_bytes((-W).tobytes())
    monkeypatch.chdir(tmp_path)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path / "named"))
    for source in (proto.SerializeToString(), shutil.copy(tmp_path / "named/m.onnx", tmp_path)):
        session = kl.InferenceSession(source, options)
        wanted = onnxruntime.InferenceSession(source, options).run(None, {"x": rows(1)})
        assert_close(session.run(None, {"x": rows(1)}), wanted, 3e-2)
        assert session.placement[0].where == "device"


def test_a_session_that_may_not_use_the_cpu_is_refused():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(kl.KernelError, match=r"has no session\.disable_cpu_ep_fallback"):
        kl.InferenceSession(LAYER, options)
