"""`accelerate` changes what computes a model, and nothing that the model computes or stores."""

import copy
import pickle
from collections import Counter

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import cute_kernels as ck
from cute_kernels.attention.turn import turn
from cute_kernels.gemm.gate import gated
from cute_kernels.integrations.transformers import accelerate, layers
from tests.support.harness import ACTIVATIONS, VIEWS, check_equal, check_error, normal, on
from tests.support.harness_8bit import relative_error

SIZES = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 3.0},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
IDS = torch.arange(80).view(2, 40) * 7 % 98 + 1


def build(name="llama", **changes):
    config = hf.AutoConfig.for_model(name, **SIZES | MODELS.get(name, {}) | changes)
    config.initializer_range = 0.1
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").train()


def pair(name="llama", **options):
    ours, theirs = build(name), build(name)
    accelerate(ours, **options)
    return ours, theirs


def step(model, **keywords):
    """The loss, and every gradient in one vector."""
    ids = IDS.to(next(model.parameters()).device)
    model.zero_grad()
    loss = model(input_ids=ids, labels=ids.masked_fill(ids % 5 == 0, -100), **keywords).loss
    loss.backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    return loss.detach(), torch.cat(
        [getattr(x, "to_local", x.detach)().flatten() for x in gradients]
    )


def check_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


class Ops(TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        return super().__enter__()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.counts[op.name().partition("::")[2]] += 1
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("name", MODELS)
def test_a_step_and_its_logits_equal_eager(name):
    ours, theirs = pair(name)
    options = {"output_router_logits": True} if "moe" in name else {}
    check_close(step(ours, **options), step(theirs, **options))
    assert ours(IDS, labels=IDS).logits is None
    found, expected = (x.eval()(IDS, labels=IDS) for x in (ours, theirs))
    check_close((found.loss, found.logits), (expected.loss, expected.logits))


def test_every_part_runs_our_ops():
    ours = pair()[0].bfloat16()
    with Ops() as seen:
        step(ours)
    counts = seen.counts
    assert counts["flash_attention"] == counts["gate"] == 2 and counts["turn"] == 4
    assert counts["matmul"] == 3 * 14 and counts["linear_cross_entropy"] == 1
    assert not counts["mm"] and not counts["_log_softmax"]


def test_the_report_and_a_second_call():
    model = build("gemma2")
    report = accelerate(model, skip=["rotary"])
    assert set(report.changed) == {"attention", "linear", "mlp", "loss"}
    assert "model.layers.1.mlp.up_proj" in report.changed["linear"]
    assert "norm: left 9 (" in str(report) and "not just weight * x / rms(x)" in str(report)
    assert set(accelerate(model).changed) == {*report.changed, "rotary"}
    check_close(step(model), step(build("gemma2")))


def test_the_loss_takes_what_a_trainer_passes():
    ours, theirs = pair()
    for keywords in {"num_items_in_batch": torch.tensor(300)}, {"shift_labels": IDS.flip(1)}:
        check_close(step(ours, **keywords), step(theirs, **keywords))
    assert len(ours(IDS, labels=IDS, return_dict=False)[1].shape) == 3
    ours.loss_function = lambda logits, *_, **__: logits.sum()
    assert ours(IDS, labels=IDS).logits is not None


def test_checkpoints_load_both_ways_and_copies_work(tmp_path):
    ours, theirs = pair(precision="fp8")
    check_equal(ours.state_dict(), theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    ours.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(theirs) and loaded.config._attn_implementation == "sdpa"
    check_equal(loaded.state_dict(), theirs.state_dict())
    for other in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        check_equal(step(other), step(ours))


def test_fp8_is_for_the_blocks_of_a_model_that_trains():
    ours, theirs = pair("qwen3_moe", precision="fp8")
    with Ops() as seen:
        found = step(ours)
    assert seen.counts["fp8_linear"] == 8 and seen.counts["moe"] == 2
    assert 0.01 < relative_error(found[1], step(theirs)[1].double()) < 0.3
    with torch.no_grad():
        check_close(ours.eval()(IDS).logits, theirs.eval()(IDS).logits)


def test_layers_with_one_input_save_its_codes_once():
    ours, saved = pair(precision="fp8")[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        shared = step(ours)
    assert len({x.data_ptr() for x in saved if x.dtype == torch.uint8}) == 2 * 4
    with Ops():  # under which each layer is on its own
        check_equal(step(ours), shared)


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_lora(is_first):
    ours, theirs = pair() if is_first else (build(), build())
    adapted = []
    for model in ours, theirs:
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        config.task_type = "CAUSAL_LM"
        adapted.append(peft.get_peft_model(model, config))
    report = accelerate(adapted[0])
    assert len(report.left["linear"]) == 28 and len(report.changed["mlp"]) == 2
    check_close(*map(step, adapted))
    assert adapted[0](input_ids=IDS, labels=IDS).logits is None
    check_close(*(x.merge_and_unload().eval()(IDS).logits for x in adapted))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    ours, theirs = pair()
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    check_close(step(ours), step(theirs))


def test_trainer(tmp_path):
    data = [{"input_ids": x, "labels": x, "unused": 1} for x in IDS.tolist() * 4]
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    options |= {"optim": "sgd", "learning_rate": 0.5, "save_strategy": "no", "disable_tqdm": True}
    arguments, found = hf.TrainingArguments(tmp_path, use_cpu=True, **options), []
    for model in pair():
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        found.append((trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]))
    check_close(*found)


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_fsdp2(is_first):
    ours, theirs = (build(tie_word_embeddings=False) for _ in range(2))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        if is_first:
            accelerate(ours)
        for module in *ours.model.layers, ours.lm_head, ours:
            fully_shard(module, mesh=mesh)
        assert not accelerate(ours).left
        check_close(step(ours), step(theirs))
        assert ours(IDS, labels=IDS).logits is None
    finally:
        dist.destroy_process_group()


@pytest.mark.full_except(precision=None)
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_one_compiled_graph(precision):
    ours = pair(precision=precision)[0]
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    found, expected = step(compiled, use_cache=False), step(ours, use_cache=False)
    assert max(map(relative_error, found, [x.double() for x in expected])) < 1e-4
    assert compiled(IDS, labels=IDS, use_cache=False).logits is None
    assert not hasattr(ours, "_loss_function") and ours.lm_head.request is None


def test_a_vision_tower_makes_one_call_for_each_layer():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"depth": 2, "hidden_size": 64, "intermediate_size": 48, "num_heads": 2}
    config = qwen.Qwen2_5_VLVisionConfig(**sizes, out_hidden_size=32, fullatt_block_indexes=[1])
    config.initializer_range, grid = 0.1, torch.tensor([[1, 20, 12], [1, 8, 10]])
    theirs = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config)
    ours, pixels = copy.deepcopy(theirs), torch.randn(320, 3 * 2 * 14 * 14)
    assert len(accelerate(ours).changed["vision"]) == 2
    with Ops() as seen:
        found = ours(pixels, grid).pooler_output
    assert seen.counts["flash_attention"] == 2
    torch.testing.assert_close(found, theirs(pixels, grid).pooler_output, rtol=1e-3, atol=1e-4)
    ours.set_attn_implementation("sdpa")
    torch.testing.assert_close(found, ours(pixels, grid).pooler_output, rtol=1e-3, atol=1e-4)


def test_bad_arguments_change_nothing():
    model = build()
    with pytest.raises(ValueError, match="precision is 'int8'"):
        accelerate(model, precision="int8")
    with pytest.raises(ValueError, match="skip is 'loss'"):
        accelerate(model, skip="loss")
    with pytest.raises(TypeError, match="model is a Linear"):
        accelerate(model.lm_head)
    assert type(model) is hf.LlamaForCausalLM and model.config._attn_implementation == "eager"


@on("native")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
def test_the_kernels_in_a_model(device, name, monkeypatch):
    monkeypatch.setattr(layers, "SMALL_LAYER", 0)
    ours, theirs = (x.to(device, torch.bfloat16) for x in pair(name))
    exact = step(copy.deepcopy(theirs).double())[1]
    assert relative_error(step(ours)[1], exact) < 2 * relative_error(step(theirs)[1], exact)
    with torch.autocast("cuda", torch.bfloat16):
        assert relative_error(step(ours.float())[1], exact) < 0.05


@on("native")
def test_a_small_layer_trains_on_pytorchs_product(device, monkeypatch):
    layer = pair()[0].to(device, torch.bfloat16).model.layers[0].mlp.up_proj
    monkeypatch.setattr(layers, "linear", lambda *arguments, **keywords: "ours")
    monkeypatch.setattr(layers, "SMALL_LAYER", 80 * layer.weight.numel())
    x = normal(80, 64, device=device)
    assert layer(x) == "ours"
    check_equal(layer(x[1:]), torch.nn.functional.linear(x[1:], layer.weight))
    for context in torch.no_grad, ck.batch_invariant:
        with context():
            assert layer(x[1:]) == "ours"


def check_against(ours, theirs, inputs, trained):
    def results(function, dtype):
        own = [x.detach().to(dtype).requires_grad_(i < trained) for i, x in enumerate(inputs)]
        found = function(*own)
        return *found, *torch.autograd.grad(
            found, own[:trained], [x.detach() for x in own[: len(found)]]
        )

    dtype = inputs[0].dtype
    for each in zip(
        results(ours, dtype), results(theirs, torch.float64), results(theirs, dtype), strict=True
    ):
        check_error(*each)


@pytest.mark.memcheck
@on("cpu", "native")
@pytest.mark.parametrize("dim", [64, 10])
def test_the_rotation_and_the_gate(device, dim):
    q, k, up = (normal(3, 17, heads, dim, device=device) for heads in (40, 2, 40))
    for view in "unbound", "one element in", "broadcast batch", "negative bit", "heads first":
        cos, sin = normal(2, 3 if view == "unbound" else 1, 17, dim, device=device)
        sides = [VIEWS[view](x).transpose(1, 2) for x in (q, k)]
        check_against(lambda *x: turn(*x, False), apply_rotary_pos_emb, [*sides, cos, sin], 2)
        check_against(
            lambda x, y: [gated(x, y, "silu")],
            lambda x, y: [ACTIVATIONS["silu"](x) * y],
            [VIEWS[view](q), up],
            2,
        )
