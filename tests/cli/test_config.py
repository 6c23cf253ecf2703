"""Overrides, the limits on interpolation, and secrets."""

from pathlib import Path

import pytest

from lightning_prof._errors import InputError
from lightning_prof._secrets import masked_arguments, masked_config, masked_text
from lightning_prof.cli.config.loading import load_config

OLD = {"class_path": "a.Old", "init_args": {"width": 4}, "dict_kwargs": {"x": 1}}
NEW = {"class_path": "a.New"}


def loaded(text, *overrides):
    Path("job.yaml").write_text(text)
    return load_config(["job.yaml"], overrides)


@pytest.mark.parametrize(
    ("override", "model", "callbacks"),
    [
        ("model.class_path=a.New", NEW, [OLD]),
        ("model={class_path: a.New}", NEW, [OLD]),
        ("model.class_path=a.Old", OLD, [OLD]),
        ("model={init_args: {depth: 2}}", OLD | {"init_args": {"width": 4, "depth": 2}}, [OLD]),
        ("trainer.callbacks.0.class_path=a.New", OLD, [NEW]),
        ("trainer.callbacks[-1]={class_path: a.New}", OLD, [NEW]),
        ("trainer.callbacks[0].width=8", OLD, [OLD | {"init_args": {"width": 8}}]),
        ("trainer.callbacks+={class_path: a.New}", OLD, [OLD, NEW]),
    ],
)
def test_an_override_merges_as_a_file_does(override, model, callbacks):
    config = loaded(str({"model": OLD, "trainer": {"callbacks": [OLD]}}), override)
    assert config == {"model": model, "trainer": {"callbacks": callbacks}}


def levels(first, each, count):
    return "\n".join(
        [f"a0: {first}", *(f"a{level}: {each.replace('#', f'a{level - 1}')}" for level in range(1, count))]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        levels("[1]", str(["${oc.select:#}"] * 9), 9),
        levels("[1]", str(["${${oc.decode:'#'}}"] * 9), 9),
        levels("{b: 1}", str(dict.fromkeys("bcdefghij", "${oc.dict.values:#}")), 9),
        levels("text", "'${#}${#}'", 40),
        levels("text", "'${oc.select:#}${oc.select:#}'", 40),
        levels("''", "'${oc.select:#}${oc.select:#}'", 40),
        levels(list(range(4000)), str(["${#}"] * 4000), 2),
    ],
    ids=["select", "nested", "values", "text", "selected text", "empty text", "long lists"],
)
def test_no_interpolation_gets_round_the_limit(text):
    with pytest.raises(InputError, match="expand too far"):
        loaded(text)


@pytest.mark.slow
def test_many_ordinary_references_are_within_the_limit():
    assert loaded("\n".join(["a: 1", *(f"b{index}: ${{a}}" for index in range(3000))]))["b2999"] == 1


def test_what_is_shared_has_no_value_from_the_environment(monkeypatch):
    monkeypatch.setenv("HUB", "made-up-1234")
    monkeypatch.setenv("SIZES", "[8, 16]")
    config = loaded(
        """
        model:
          class_path: a.B
          init_args: {hub: "${oc.env:HUB}", url: "x/${.hub}", sizes: "${oc.decode:${oc.env:SIZES}}"}
        data: {same: "${model.init_args}", rate: "${trainer.max_epochs}"}
        trainer: {max_epochs: 8, logger: {class_path: a.C, name: "${oc.env:HUB}"}}
        """
    )
    assert config["model"]["init_args"] == {"hub": "made-up-1234", "url": "x/made-up-1234", "sizes": [8, 16]}
    logger = [{"class_path": "a.C", "init_args": {"name": "made-up-1234"}}]  # as LightningCLI may complete it
    shared = config.shareable({**config, "trainer": {"max_epochs": 8, "logger": logger}})
    written = {"hub": "${oc.env:HUB}", "url": "x/${.hub}", "sizes": "${oc.decode:${oc.env:SIZES}}"}
    assert (shared["model"]["init_args"], shared["data"]) == (written, {"same": written, "rate": 8})
    assert "made-up" not in str(shared)


@pytest.mark.parametrize(
    "key", ["token", "hf_token", "HF_TOKEN", "apiKey", "api-key", "aws_secret_access_key", "db_password", "credentials"]
)
def test_a_key_that_looks_like_a_secret(key):
    assert masked_config({"a": [{key: "abc"}, {key: 1234}, {key: None}]}) == {
        "a": [{key: "***"}, {key: "***"}, {key: None}]
    }
    assert masked_arguments([f"--{key}", "abc", f"--a.{key}=abc", "x"]) == [f"--{key}", "***", f"--a.{key}=***", "x"]


@pytest.mark.parametrize(
    "key", ["max_tokens", "tokenizer", "pad_token", "tokens_fn", "key", "label_key", "author", "token_dim"]
)
def test_a_key_that_is_no_secret(key):
    assert (masked_config({key: "abc"}), masked_text(f"{key}=abc")) == ({key: "abc"}, f"{key}=abc")


def test_a_secret_variables_value_is_masked_wherever_it_stands(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "made-up-1234")
    assert masked_text("refused made-up-1234.") == "refused ***."
