"""TRL's trainers on a patched model and our head, against stock ones."""

import copy
import pickle
import warnings
from dataclasses import fields
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.utils import convert_to_fp32
from tokenizers import Tokenizer, models, pre_tokenizers

import kernelzoo as kz
from kernelzoo.integrations import trl_head
from kernelzoo.runtime import fast_paths

from .test_patch import assert_close, batch, build, pair

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TEXTS = [" ".join(str(2 + (row * 7 + i * i) % 90) for i in range(3 + row % 4)) for row in range(8)]
COLUMNS = {
    "SFT": {"text": TEXTS},
    "DPO": {"prompt": TEXTS, "chosen": [f" {t}" for t in TEXTS[::-1]], "rejected": [" 5 6"] * 8},
    "KTO": {
        "prompt": TEXTS,
        "completion": [f" {t}" for t in TEXTS[::-1]],
        "label": [True, False] * 4,
    },
    "GRPO": {"prompt": TEXTS},
}
SETTINGS = {
    "DPO": {"use_weighting": True},
    "GRPO": {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7, "beta": 0.1},
}


@pytest.fixture(autouse=True)
def stock_head_afterwards():
    yield
    kz.patch_trl(False)


def tokenizer():
    words = Tokenizer(models.WordLevel({str(i): i for i in range(101)}, "2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def reward(completions, **others):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def trainer_of(kind, model, folder):
    torch.manual_seed(2)
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    settings |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=getattr(trl, f"{kind}Config")(folder, **settings, **SETTINGS.get(kind, {})),
        train_dataset=datasets.Dataset.from_dict(COLUMNS[kind]),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
        **({"reward_funcs": reward} if kind == "GRPO" else {}),
    )


@pytest.mark.parametrize("kind", COLUMNS)
def test_trainers_log_what_they_do_with_their_own_head(device, tmp_path, kind):
    logs = []
    for ours, model in zip((False, True), pair(device), strict=True):
        kz.patch_trl(ours)
        with mock.patch.object(trl_head, "all_statistics", wraps=trl_head.all_statistics) as head:
            (trainer := trainer_of(kind, model, tmp_path)).train()
        assert head.called == ours
        steps = trainer.state.log_history[:2]
        logs.append([{k: float(v) for k, v in s.items() if "time" not in k} for s in steps])
    assert {"loss", "grad_norm", "entropy"} <= logs[0][1].keys()
    torch.testing.assert_close(*logs, rtol=2e-3, atol=2e-4)


def test_the_report_says_whose_head_runs(device, tmp_path):
    report = kz.patch(build(device))
    trainer = trainer_of("SFT", report.model, tmp_path)
    trainer.accelerator.native_amp = True  # It then wraps the forward again.
    trainer.accelerator.prepare(report.model)
    assert "call kernelzoo.patch_trl()" in report.limited[""]
    kz.patch_trl()
    assert report.limited == {}


def head_arguments(device, *more):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s, device=device).requires_grad_() for s in ((5, 8), (9, 8), 9))
    outputs = ("log_probs", *trl_head._RESULTS)
    return x, weight, bias, torch.arange(5, device=device), 0.8, 4, 3.0, 0.5, outputs, *more


def test_every_output_with_a_scale_a_cap_and_a_bias(device):
    results = []
    for ours in (False, True):
        kz.patch_trl(ours)
        arguments = head_arguments(device)
        found = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments)
        results.append((found, torch.autograd.grad((found[0] + 2 * found[1]).sum(), arguments[:3])))
    assert_close(*results)


def test_what_ours_cannot_do_goes_to_trls_head_with_a_warning(device, monkeypatch):
    kz.patch_trl()
    monkeypatch.setattr(fast_paths, "_warned", set())
    arguments = head_arguments(device, None, torch.zeros(5, 2, dtype=torch.long, device=device))
    with pytest.warns(kz.FastPathWarning, match="TRL runs its own head.*score_ids"):
        found = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments)
    assert found[5].shape == (5, 2)


def test_an_unknown_head_is_refused():
    with (
        mock.patch("trl.trainer.utils._ChunkedLogProbFunction", None),
        pytest.raises(RuntimeError, match="expected TRL 1.15"),
    ):
        kz.patch_trl()


def test_a_model_that_sft_trainer_has_tagged_keeps_its_logits(device):
    (stock, patched), inputs = pair(device), batch(device)
    patched.add_model_tags(trl.SFTTrainer._tag_names)
    assert_close(patched(**inputs).logits, stock(**inputs).logits)
    assert patched(**inputs, skip_logits=True).logits is None


def all_fields(output):
    return [getattr(output, field.name) for field in fields(output)]


def test_whoever_reads_dropped_logits_is_told_of_keep_logits(device):
    (stock, patched), inputs = pair(device), batch(device)
    with warnings.catch_warnings(action="error"):
        output = convert_to_fp32(patched(**inputs, use_cache=False))
        assert isinstance(output, type(stock(**inputs))) and "logits=None" in repr(output)
        assert all_fields(output)[1] is None
        assert output.get("logits") is None and output[0] is output["loss"] is output.loss
        assert pickle.loads(pickle.dumps(output)).loss == copy.copy(output).loss
    with pytest.warns(UserWarning, match=r"keep_logits=True"):
        assert output.logits is None
    with pytest.raises(KeyError, match=r"keep_logits=True"):
        output["logits"]
