import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import kernelzoo as kz


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_a_new_module_scales_by_one(backend, offset):
    norm = kz.nn.RMSNorm(32, weight_offset=offset, device=backend.device)
    x = backend.draw().normal(4, 32, dtype=torch.float32)
    torch.testing.assert_close(norm(x), torch.nn.functional.rms_norm(x, [32], eps=1e-6))
    assert list(norm.state_dict()) == ["weight"]


@pytest.mark.parametrize(("kind", "offset"), [(LlamaRMSNorm, 0.0), (GemmaRMSNorm, 1.0)])
def test_adoption_shares_the_weight(backend, kind, offset):
    stock = kind(32, eps=1e-2).to(backend.device).eval()
    stock.register_forward_hook(lambda *_: calls.append(1))
    calls = []
    adopted = kz.nn.RMSNorm.from_transformers(stock)
    assert not calls
    assert adopted.weight is stock.weight
    assert (adopted.eps, adopted.weight_offset, adopted.training) == (1e-2, offset, False)
    torch.nn.init.normal_(stock.weight)
    for dtype in (torch.float32, torch.float16):
        x = backend.draw().normal(4, 32, dtype=dtype)
        torch.testing.assert_close(adopted(x), stock(x), rtol=2e-3, atol=1e-5)


def test_adoption_needs_no_real_weights():
    with torch.device("meta"):
        assert kz.nn.RMSNorm.from_transformers(GemmaRMSNorm(32)).weight_offset == 1


@pytest.mark.parametrize(
    "module",
    [
        torch.nn.LayerNorm(8),
        torch.nn.LayerNorm(8, bias=False),
        torch.nn.Linear(8, 8),
        Qwen3NextRMSNormGated(8),
    ],
)
def test_other_modules_are_refused(module):
    with pytest.raises(TypeError, match=type(module).__name__):
        kz.nn.RMSNorm.from_transformers(module)


@pytest.mark.parametrize(
    "arguments", [{"hidden_size": -1}, {"hidden_size": (8,)}, {"eps": -1}, {"weight_offset": None}]
)
def test_bad_constructor_arguments_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        kz.nn.RMSNorm(**{"hidden_size": 8} | arguments)


@pytest.mark.parametrize("config", [LlamaConfig, Gemma2Config])
@pytest.mark.thorough("interpreter")
def test_a_model_keeps_its_loss_and_gradients_and_compiles_whole(backend, config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 50, "head_dim": 16}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(config(**sizes, **counts)).to(backend.device)
    tokens = torch.randint(50, (2, 6), device=backend.device)

    def step(model):
        loss = model(tokens, use_cache=False).logits.square().mean()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = step(model)
    norms = [(name, m) for name, m in model.named_modules() if type(m).__name__.endswith("RMSNorm")]
    assert norms
    for name, norm in norms:
        model.set_submodule(name, kz.nn.RMSNorm.from_transformers(norm))
    torch.testing.assert_close(step(model), expected)
    torch.compiler.reset()
    torch.testing.assert_close(
        step(torch.compile(model, fullgraph=True, backend="aot_eager")), expected
    )
