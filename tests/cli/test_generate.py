import json
import sys

import huggingface_hub
import numpy as np
import pytest
from typer.testing import CliRunner

from kernellang.cli.main import app
from kernellang.errors import KernelError
from kernellang.models.decoder import Decoder
from tests.models.checkpoints import CONTEXT, byte_tokenizer, random_weights, reference_logits, save

PROMPT = "Grüße"


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "model", "llama")


def generate(model, *flags, prompt=PROMPT):
    return CliRunner().invoke(app, ["generate", str(model), "--prompt", prompt, *flags], catch_exceptions=False)


def report(model, *flags, prompt=PROMPT):
    return json.loads(generate(model, "--json", *flags, prompt=prompt).stdout)


def greedy(count):
    tokens = byte_tokenizer().encode(PROMPT).ids
    for _ in range(count):
        tokens.append(int(reference_logits("llama", tokens)[-1].argmax()))
    return tokens[-count:]


def test_it_is_greedy_and_reads_files_as_windows_saves_them(folder):
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    found = report(folder, "--max-tokens", "6")
    assert (found["tokens"], found["stop"]) == (greedy(6), "max-tokens")
    assert found["text"] == byte_tokenizer().decode(greedy(6))
    assert found["tokens_per_second"] > 0 and found["host_only_seconds"] is None


def test_the_text_is_followed_by_the_modelled_figures(folder):
    flags = ("--target", "pim", "--set", "channels=4", "--max-tokens", "3")
    found, printed = report(folder, *flags), generate(folder, *flags).stdout
    assert found["seconds"] == pytest.approx(found["device_seconds"] + found["link_seconds"] + found["host_seconds"])
    assert found["device_seconds"] == pytest.approx(found["cycles"] / 2e9)
    assert found["share_in_banks"] == 1
    assert printed.startswith(found["text"] + "\n")
    figures = (f"{found['tokens_per_second']:,.1f}", f"{found['joules'] * 1e3:,.3f} mJ", "channels=4", "host-only")
    assert all(each in printed for each in figures)


def test_any_of_the_models_end_tokens_ends_the_text(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, greedy(2)[1]]}))
    found = report(folder)
    assert (found["tokens"], found["stop"]) == (greedy(1), "end-of-text")


def test_it_stops_when_the_context_is_full(tmp_path):
    found = report(save(tmp_path, "llama", max_position_embeddings=9), "--max-tokens", "1000000000")
    assert (found["tokens"], found["stop"]) == (greedy(3), "context")


def test_ctrl_c_keeps_the_text_so_far(folder, monkeypatch):
    step = Decoder.step

    def interrupted(decoder, token):
        if decoder.length == len(PROMPT.encode()) + 1:
            raise KeyboardInterrupt
        return step(decoder, token)

    monkeypatch.setattr(Decoder, "step", interrupted)
    result = generate(folder, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["tokens"], found["stop"]) == (130, greedy(2), "interrupted")


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"model_type": "bert"}, "unsupported", "'bert' model.*GPT-2 or Llama"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "unsupported", "'yarn'.*'llama3'"),
        ({"quantization_config": {"bits": 4}}, "unsupported", "quantised"),
        ({"is_causal": False}, "unsupported", "is_causal is False"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "unsupported", "parameter full_attention"),
        ({"rope_scaling": {"type": "linear"}}, "bad-file", "lacks its factor"),
        ({"rms_norm_eps": float("inf")}, "bad-file", "rms_norm_eps is inf"),
        ({"eos_token_id": "256"}, "bad-file", "eos_token_id.* is '256'"),
        ({"hidden_size": "wide"}, "bad-file", "hidden_size is 'wide'"),
        ({"num_key_value_heads": 3}, "bad-file", "no multiple"),
        ({"intermediate_size": 80}, "bad-file", r"gate_proj.* \[96, 64\].* \[80, 64\]"),
        ({"num_hidden_layers": 3}, "bad-file", "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "bad-file", "more layers"),
        ({"vocab_size": 100}, "bad-file", "tokenizer that belongs"),
    ],
)
def test_a_configuration_that_cannot_be_run_is_explained(tmp_path, changes, code, words):
    with pytest.raises(KernelError, match=f"(?s){code}.*{words}"):
        generate(save(tmp_path, "llama", **changes))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-9])
    with pytest.raises(KernelError, match=f"bad-file.*{file.partition('.')[0]}"):
        generate(folder)
    (folder / file).unlink()
    with pytest.raises(KernelError, match=f"bad-file.* has (no|neither) {file}"):
        generate(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_a_weight_that_would_be_left_out_is_refused(tmp_path, name):
    with pytest.raises(KernelError, match=f"have {name}, which"):
        generate(save(tmp_path, "llama", random_weights("llama") | {name: np.ones(64, np.float32)}))


def test_saved_frequencies_and_other_heads_change_nothing(tmp_path):
    idle = dict.fromkeys(["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.weight"], np.ones(8, np.float32))
    assert report(save(tmp_path, "llama", random_weights("llama") | idle), "--max-tokens=1")["tokens"] == greedy(1)


@pytest.mark.parametrize("flag", ["--top-p=0.5", "--temperature=nan"])
def test_a_sampling_flag_that_cannot_take_effect_is_refused(folder, flag):
    assert generate(folder, flag).exit_code == 2


def test_a_nan_in_the_weights_is_not_passed_off_as_text(tmp_path):
    weights = random_weights("llama")
    weights["model.norm.weight"][3] = np.nan
    with pytest.raises(KernelError, match="not all finite"):
        generate(save(tmp_path, "llama", weights))


def test_a_prompt_beyond_the_context_is_refused_before_the_weights_are_read(folder):
    (folder / "model.safetensors").unlink()
    with pytest.raises(KernelError, match=f"(?s){CONTEXT + 1} tokens.*{CONTEXT}.*shorten"):
        generate(folder, prompt="a" * (CONTEXT + 1))


def test_a_model_too_large_for_the_banks_is_refused_before_the_weights_are_read(tmp_path):
    """A channel holds 512 MiB, and these layers take 6.5 MiB each."""
    folder = save(tmp_path, "llama", num_hidden_layers=100, hidden_size=1024)
    with pytest.raises(KernelError, match=r"(?s)out-of-memory.*of the banks.*add --set channels=2"):
        generate(folder, "--target", "pim", "--set", "channels=1")


def test_a_name_that_is_no_folder_goes_to_the_hub(folder, monkeypatch):
    def download(name, file):
        if name != "someone/tiny":
            raise OSError("404: no such repository")
        if not (folder / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert report("someone/tiny", "--max-tokens", "1")["tokens"] == greedy(1)
    with pytest.raises(KernelError, match=r"someone/else is no folder.*404"):
        generate("someone/else")
    with pytest.raises(KernelError, match="there is no folder"):
        generate(folder / "absent")


def test_without_the_extra_it_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(KernelError, match=r"(?s)bad-install.*pip install \"\.\[llm\]\".* checkout"):
        generate(folder)


@pytest.mark.torch
def test_a_published_instruct_model_answers_in_the_banks():
    flags = ("--chat", "--target", "pim")
    found = report("HuggingFaceTB/SmolLM2-135M-Instruct", *flags, prompt="What is the capital of France?")
    assert (found["text"], found["stop"]) == ("The capital of France is Paris.", "end-of-text")
    assert found["share_in_banks"] >= 0.95
