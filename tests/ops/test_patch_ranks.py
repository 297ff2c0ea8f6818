"""A patched model on several ranks, against the stock one on a single rank."""

import copy
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp

import kernelzoo as kz
from kernelzoo.integrations import causal_loss, mlps, projections, residual, rotary

from .ranks import COUNTS, DEVICE, check_on_ranks
from .test_patch import assert_close, batch, build
from .test_patch_lora import adapted, fused_blocks
from .test_sharded_ops import whole

FUSIONS = {
    "gated_mlp": mlps,
    "add_rms_norm": residual,
    "normed_block": projections,
    "rope": rotary,
    "head_loss": causal_loss,
}
EVERYTHING = {"normed_block": 4, "rope": 2, "head_loss": 1}
SPLIT = dict.fromkeys(FUSIONS, 2) | {"head_loss": 1}
"""Under tensor parallelism, an MLP is a step of its own."""


@contextmanager
def counted_fusions():
    """Unlike a dispatch mode, this leaves the ops on their eager routes."""
    counts = Counter()
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            for name, owner in FUSIONS.items()
        }
        yield counts
    counts.update({name: spy.call_count for name, spy in spies.items() if spy.call_count})


def model(family="llama", **settings):
    return build(DEVICE, family, **{"num_key_value_heads": 4, "vocab_size": 104} | settings)


def inputs():
    tokens = batch(DEVICE, 4)["input_ids"]
    tokens = torch.cat([tokens, tokens[:, :1]], 1)
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def assert_trains_alike(stock, patched, report, rows=slice(None), fusions=EVERYTHING):
    """`rows` are this rank's share of the batch."""
    own = inputs() | {name: inputs()[name][rows] for name in ("input_ids", "labels")}
    optimizers = torch.optim.AdamW(stock.parameters()), kz.optim.AdamW(patched.parameters())
    for _ in range(2):
        stock(**inputs()).loss.backward()
        with counted_fusions() as counts:
            output = patched(**own)
        assert (output.logits, counts) == (None, fusions)
        assert_close(output.loss, stock(**own).loss)
        output.loss.backward()
        assert_close(*([whole(p.grad) for p in m.parameters()] for m in (patched, stock)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert not report.skipped
    assert bool(report.limited) == ("normed_block" not in fusions), report.limited
    with torch.no_grad():
        ours, theirs = patched.eval()(**own, skip_logits=True), stock.eval()(**own)
        assert_close((ours.loss, whole(patched(**own).logits)), (theirs.loss, theirs.logits))


def share(mesh):
    size = 4 // mesh.size()
    return slice(mesh.get_local_rank() * size, (mesh.get_local_rank() + 1) * size)


def ddp(mesh, folder):
    stock = model("gemma3_text")
    report = kz.patch(copy.deepcopy(stock))
    wrapped = torch.nn.parallel.DistributedDataParallel(report.model)
    assert_trains_alike(stock, wrapped, report, share(mesh))


def shard(patched, mesh, head=False, **options):
    for module in [*patched.model.layers, *[patched.lm_head] * head, patched]:
        fully_shard(module, mesh=mesh, **options)
    return patched


def fsdp(mesh, folder):
    for patch_first, head in ((True, False), (False, True)):
        stock, patched = model("qwen2"), model("qwen2")
        report = kz.patch(patched) if patch_first else None
        shard(patched, mesh, head)
        assert_trains_alike(stock, patched, report or kz.patch(patched), share(mesh))


def fsdp_in_mixed_precision(mesh, folder):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16)
    stock, patched = model(), kz.patch(model()).model
    fully_shard(patched.lm_head, mesh=mesh, mp_policy=policy)
    shard(patched, mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    losses = [each(**inputs()).loss for each in (patched, stock)]
    torch.testing.assert_close(*losses, rtol=1e-2, atol=0)
    sum(losses).backward()
    grads = [whole(each.lm_head.weight.grad) for each in (patched, stock)]
    assert (grads[0] - grads[1]).norm() < 0.05 * grads[1].norm()


def lora(mesh, folder):
    for sharded in (False, True):
        stock, patched = adapted(model()), adapted(model())
        report, rows = kz.patch(patched), share(mesh)
        patched.gradient_checkpointing_enable({"use_reentrant": False})
        if sharded:
            shard(patched.base_model.model, mesh)
        wrapped = patched if sharded else torch.nn.parallel.DistributedDataParallel(patched)
        with fused_blocks() as blocks:
            loss = wrapped(
                **inputs() | {n: inputs()[n][rows] for n in ("input_ids", "labels")}
            ).loss
        (loss + stock(**inputs()).loss).backward()
        assert_close(*([whole(p.grad) for p in m.parameters()] for m in (patched, stock)))
        assert (len(blocks), report.limited) == (6, {})


def split_by_width(patched, mesh):
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {f"model.layers.*.{name}": tp.ColwiseParallel() for name in columns}
    plan |= {
        f"model.layers.*.{n}": tp.RowwiseParallel() for n in ("self_attn.o_proj", "mlp.down_proj")
    }
    plan["lm_head"] = tp.ColwiseParallel(output_layouts=Replicate())
    return tp.parallelize_module(patched, mesh, plan)


def tensor_parallel(mesh, folder):
    for family in ("qwen2", "granite", "gemma2"):
        settings = {"tie_word_embeddings": False, "logits_scaling": 3.0}
        patched = split_by_width(model(family, **settings), mesh)
        assert_trains_alike(model(family, **settings), patched, kz.patch(patched), fusions=SPLIT)


def tensor_parallel_inside_fsdp(mesh, folder):
    shape = max(1, mesh.size() // 2), min(2, mesh.size())
    grid = init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "width"))
    report = kz.patch(model())
    shard(split_by_width(report.model, grid["width"]), grid["data"], head=True)
    assert_trains_alike(model(), report.model, report, share(grid["data"]), SPLIT)


def sequence_parallel(mesh, folder):
    rows, report = Shard(1), kz.patch(model())
    layer = {
        "input_layernorm": tp.SequenceParallel(),
        "self_attn": tp.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": rows},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
        **{f"self_attn.{name}_proj": tp.ColwiseParallel() for name in "qkv"},
        "self_attn.o_proj": tp.RowwiseParallel(output_layouts=rows),
        "post_attention_layernorm": tp.SequenceParallel(),
        "mlp.gate_proj": tp.ColwiseParallel(),
        "mlp.up_proj": tp.ColwiseParallel(),
        "mlp.down_proj": tp.RowwiseParallel(output_layouts=rows),
    }
    plan = {f"model.layers.*.{name}": style for name, style in layer.items()}
    plan["model.norm"] = tp.SequenceParallel(use_local_output=True)
    plan["lm_head"] = tp.ColwiseParallel(input_layouts=rows, output_layouts=Replicate())
    tp.parallelize_module(report.model, mesh, plan)

    def keep_own_rows(module, args, kwargs):
        whole_rows = torch.distributed.tensor.DTensor.from_local(args[0], mesh)
        return (whole_rows.redistribute(placements=[rows]).to_local(),), kwargs

    report.model.model.layers[0].register_forward_pre_hook(keep_own_rows, with_kwargs=True)
    # The rows are gathered between the first norm and the projections.
    fusions = {name: count for name, count in SPLIT.items() if name != "normed_block"}
    assert_trains_alike(model(), report.model, report, fusions=fusions)


def transformers_loader(mesh, folder):
    if mesh.size() == 1:
        return
    rank, count = str(dist.get_rank()), str(mesh.size())
    environ = {"RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    environ["LOCAL_RANK"] = str(torch.cuda.current_device()) if DEVICE == "cuda" else rank
    for family in ("llama", "gemma3_text"):
        if dist.get_rank() == 0:
            model(family).save_pretrained(folder / family)
        dist.barrier()
        for kind, rows in (("fsdp_size", share(mesh)), ("tp_size", slice(None))):
            config = transformers.distributed.DistributedConfig(**{kind: mesh.size()})
            with mock.patch.dict("os.environ", environ):
                patched = transformers.AutoModelForCausalLM.from_pretrained(
                    folder / family, distributed_config=config
                ).train()
            fusions = SPLIT if kind == "tp_size" else EVERYTHING
            assert_trains_alike(model(family), patched, kz.patch(patched), rows, fusions)


@pytest.mark.parametrize("count", COUNTS)
def test_ranks_agree_with_one(count, tmp_path):
    checks = [ddp, fsdp, fsdp_in_mixed_precision, tensor_parallel, tensor_parallel_inside_fsdp]
    check_on_ranks(count, [*checks, lora, sequence_parallel, transformers_loader], tmp_path)
