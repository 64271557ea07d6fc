"""transformers' continuous batching with our attention, against eager attention."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.generation import continuous_batching as theirs

from benchmarks import serving
from cute_kernels.integrations.transformers import NAME, attention, batching, masks, steps
from tests.integrations.test_transformers import (
    CONFIGS,
    DECODER,
    VOCAB,
    WINDOW,
    build,
    on_cpu,
    with_ours,
)
from tests.support import harness

PAGE, BUDGET, NEW = 8, 24, 5  # tokens of a page, of a step, and after each prompt
LENGTHS = 3, 53, 1, 17, 30  # chunks are longer than the window, and end within pages
OPTIONS = {
    "page_size" if hasattr(hf.ContinuousBatchingConfig, "page_size") else "block_size": PAGE,
    "num_blocks": 64,
    "max_batch_tokens": BUDGET,
    "max_requests_per_batch": 4,
    "return_logprobs": True,
}
# Pages of a request that transformers' table holds. Longer requests come as lists of rows.
TABLES = {"whole": None, "short": 3, "none": 0}


@pytest.fixture(autouse=True)
def host_memory(monkeypatch):
    """Without a GPU or psutil, transformers 5.17 finds no room for any cache."""
    if not torch.cuda.is_available():
        memory = torch.device("cpu"), 2**32, 0, 0
        monkeypatch.setattr(theirs.cache, "get_device_and_memory_breakdown", lambda: memory, False)


@pytest.fixture
def calls(monkeypatch):
    """The cached and the new tokens of each request, in every call on the CPU."""
    seen, right = [], steps.flash_attention_kvcache

    def recorded(q, k_cache, v_cache, lengths, **options):
        added = options["cu_seqlens_q"].diff()
        seen.append(list(zip(lengths.tolist(), added.tolist(), strict=True)) if q.is_cpu else None)
        return right(q, k_cache, v_cache, lengths, **options)

    monkeypatch.setattr(steps, "flash_attention_kvcache", recorded)
    return seen


def draw_prompts(lengths=LENGTHS):
    return [torch.randint(1, VOCAB, (length,)).tolist() for length in lengths]


def greedy():
    return hf.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)


def serve(model, prompts, persistent=False, **options):
    options = hf.ContinuousBatchingConfig(**OPTIONS | options)
    results = model.generate_batch(prompts, greedy(), options, persistent_manager=persistent)
    assert [x.error for x in results.values()] == [None] * len(prompts)
    return list(results.values())


def paged_eager(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("paged|eager")
    return model


@torch.no_grad()
def recomputed(model, result):
    """The log-probabilities before each generated token, from one pass without a cache."""
    assert len(result.generated_tokens) == NEW
    text = torch.tensor([result.prompt_ids + result.generated_tokens[:-1]], device=model.device)
    return model.eval()(text).logits[0, -NEW:].log_softmax(1).cpu()


def check_exact(model, results):
    for result in results:
        best = recomputed(model, result).max(1)
        assert result.generated_tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, rtol=0, atol=1e-4)


def errors(model, results):
    """Of the log-probabilities of the chosen tokens."""
    exact = [recomputed(model, x)[range(NEW), x.generated_tokens] for x in results]
    return torch.tensor([x.logprobs for x in results]) - torch.stack(exact)


def check_rounded(model, prompts, **options):
    """In bf16 the error may be thrice eager's, and the tokens may part only at a near tie."""
    ours = serve(with_ours(model).bfloat16(), prompts, **options)
    eager = serve(paged_eager(model).bfloat16(), prompts)
    usual = errors(model, eager).square().mean().sqrt()
    assert errors(model, ours).square().mean().sqrt() <= 3 * usual
    for one, other in zip(ours, eager, strict=True):
        pairs = zip(one.generated_tokens, other.generated_tokens, strict=True)
        for row, (a, b) in zip(recomputed(model, one), pairs, strict=True):
            if a != b:
                assert abs(row[a] - row[b]) <= 8 * usual
                break


@on_cpu
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gpt_oss"])
@pytest.mark.full_except(name="gpt_oss")
def test_tokens_are_those_of_paged_eager_attention(device, calls, name):
    model, prompts = build(name, device), draw_prompts()
    ours, eager = serve(with_ours(model), prompts), serve(paged_eager(model), prompts)
    assert [x.generated_tokens for x in ours] == [x.generated_tokens for x in eager]
    assert any({1} < {added for _, added in call} for call in calls), "no mixed step"
    assert any({1} == {added for _, added in call} for call in calls), "no step of decodes"
    assert any(cached > WINDOW and added > 1 for call in calls for cached, added in call)


@on_cpu
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.full_except(name="gemma2")
def test_results_are_those_of_a_pass_without_a_cache(device, name, table):
    model = build(name, device)
    results = serve(with_ours(model), draw_prompts(), max_blocks_per_request=TABLES[table])
    check_exact(model, results)


@on_cpu
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.full_except(table="short")
def test_steps_padded_as_for_graphs(device, monkeypatch, calls, table):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    model = build("qwen3", device)
    options = {"q_padding_interval_size": 16, "kv_padding_interval_size": 64}
    options |= {"varlen_compile_config": hf.CompileConfig(), "use_cuda_graph": False}
    results = serve(
        with_ours(model), draw_prompts(), max_blocks_per_request=TABLES[table], **options
    )
    check_exact(model, results)
    assert any((0, 0) in call for call in calls)


@on_cpu
@pytest.mark.full
def test_compiled_steps(device):
    torch.compiler.reset()
    model, config = build("qwen3", device), hf.CompileConfig(backend="aot_eager", mode=None)
    options = {"varlen_compile_config": config, "decode_compile_config": config}
    check_exact(model, serve(with_ours(model), draw_prompts(), **options))


@on_cpu
@pytest.mark.full
def test_the_wrappers_break_no_graph_of_other_attention(device):
    def forward(tokens):
        return batching._forward(lambda runner, model, x: x + 1, None, model, tokens)

    model = build("llama", device)
    assert torch.compile(forward, fullgraph=True, backend="eager")(torch.zeros(())) == 1


@on_cpu
@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.full_except(name="qwen3")
def test_requests_share_a_prefix(device, calls, name):
    model, (prefix, *ends) = build(name, device), draw_prompts([2 * PAGE + 3, 2, 9])
    options = hf.ContinuousBatchingConfig(**OPTIONS)
    with with_ours(model).continuous_batching_context_manager(
        greedy(), continuous_batching_config=options
    ) as manager:
        for end in ends:
            calls.clear()
            manager.add_request(prefix + end)
            check_exact(model, [manager.get_result(timeout=60)])
    assert calls[0] == [(2 * PAGE, 3 + len(ends[1]))]


@on_cpu
@pytest.mark.full
def test_requests_outgrow_the_cache(device):
    model = build("gemma2", device)
    ours = serve(with_ours(model), draw_prompts([14, 15, 16, 13]), num_blocks=8, safety_margin=0.0)
    for result in ours:
        assert result.generated_tokens == recomputed(model, result).argmax(1).tolist()


@harness.on("mock", "native")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3", {"max_blocks_per_request": TABLES["short"]}),
        ("mistral", {"use_async_batching": False}),
        ("qwen3", {"use_cuda_graph": False, "max_blocks_per_request": TABLES["none"]}),
    ],
)
@pytest.mark.slow
@pytest.mark.full_except(name="llama")
def test_the_kernels_give_the_tokens_of_eager_attention(device, monkeypatch, calls, name, options):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: replayed.append(replay(x)))
    model = build(name, device, head_dim=64, initializer_range=0.1)
    check_rounded(model, draw_prompts(), **options)
    assert calls
    assert bool(replayed) == (device == "cuda" and "use_cuda_graph" not in options)


class Readers(TorchDispatchMode):
    """The operators that compute from the cache, and those that read a value on the host."""

    def __init__(self, pages):
        super().__init__()
        self.storages, self.seen = {x.untyped_storage().data_ptr() for x in pages}, set()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        reads = any(x.untyped_storage().data_ptr() in self.storages for x in tensors)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if (reads and not op.is_view) or (waits and op != torch.ops.aten.index.Tensor):
            self.seen.add(op.name())
        return op(*arguments, **(keywords or {}))


@on_cpu
@pytest.mark.parametrize("table", ["whole", "none"])
def test_nothing_gathers_the_context_or_waits_for_the_device(device, monkeypatch, table):
    runner, seen = theirs.model_runner.ModelRunner, set()
    right = runner._forward_process_and_sample

    def watched(self, *arguments):
        with Readers(steps._pages(self.cache, 0) + steps._pages(self.cache, 1)) as readers:
            right(self, *arguments)
        seen.update(readers.seen)

    monkeypatch.setattr(runner, "_forward_process_and_sample", watched)
    model = with_ours(build("qwen3", device))
    serve(model, draw_prompts([30, 2]), max_blocks_per_request=TABLES[table])
    assert seen == {"cute_kernels::flash_attention_kvcache_append"}


@on_cpu
def test_the_host_lists_no_keys_while_requests_fit_the_table(device, monkeypatch):
    monkeypatch.delattr(theirs.cache.PagedAttentionCache, "extend_read_and_write_indices")
    serve(with_ours(build("qwen3", device)), draw_prompts([30, 2]))


@on_cpu
def test_an_installed_flash_attention_does_not_replace_ours(device, monkeypatch):
    monkeypatch.setattr(theirs.continuous_api, "is_flash_attn_3_available", lambda **options: True)
    model = with_ours(build("llama", device)).bfloat16()
    model.init_continuous_batching(greedy())
    assert model.config._attn_implementation == NAME


@on_cpu
@pytest.mark.parametrize("name", [NAME, "paged|eager"])
def test_only_ours_gets_other_defaults(device, monkeypatch, name):
    model = build("llama", "meta")
    model.set_attn_implementation(name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(theirs.initialization, "get_accelerator_graph_name", lambda: "cuda", False)
    options = model.init_continuous_batching(greedy()).continuous_batching_config
    chosen = *options.cuda_graph_booleans, options.use_async_batching
    assert {*chosen, options.max_blocks_per_request > 0} == {name == NAME}
    on_the_cpu = with_ours(build("llama", device)).init_continuous_batching(greedy())
    assert not any(on_the_cpu.continuous_batching_config.cuda_graph_booleans)


# The benchmark, at toy size.


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated GPU")
    monkeypatch.setattr(serving, "ROUNDS", 1)
    monkeypatch.setattr(serving, "DTYPE", torch.float32)
    return serving.Load(CONFIGS["llama"](), 3, 2, 40, new_tokens=3, step_tokens=BUDGET)


def test_the_benchmark_reports_speed_and_equal_tokens(load, tmp_path, capsys):
    serving.run(load, "cpu", tmp_path / "run.json")
    result = json.loads((tmp_path / "run.json").read_text())
    assert result["new_tokens"] == 9 and all(0 < x < 60 for x in result["seconds"].values())
    assert "| 100.0% | 100% |" in capsys.readouterr().out


@pytest.mark.full
def test_other_tokens_fail_the_benchmark(load, monkeypatch):
    right = steps.flash_attention_kvcache
    monkeypatch.setattr(steps, "flash_attention_kvcache", lambda *x, **y: -right(*x, **y))
    with pytest.raises(SystemExit, match="tokens are equal"):
        serving.run(load, "cpu", None)


def test_tokens_count_up_to_the_first_difference():
    assert serving.agreement([[1, 2, 3], [4, 5, 6]], [[1, 2, 3], [4, 0, 6]]) == (4 / 5, 1 / 2)


# Errors.


@on_cpu
@pytest.mark.parametrize("names", [(NAME, "paged|eager"), ("paged|eager", NAME)])
def test_a_persistent_manager_keeps_to_its_attention(device, names):
    model, prompts = build("mistral", device), draw_prompts([2])
    model.set_attn_implementation(names[0])
    for _ in range(2):
        serve(model, prompts, persistent=True)
    model.set_attn_implementation(names[1])
    with pytest.raises(ValueError, match="destroy_cached_continuous_batching_manager"):
        serve(model, prompts)
    model.destroy_cached_continuous_batching_manager()
    serve(model, prompts)


def test_cached_latents_are_refused():
    model = with_ours(build("llama", "cpu", kv_lora_rank=8))
    with pytest.raises(ValueError, match="kv_lora_rank"):
        model.init_continuous_batching(greedy())


@pytest.mark.parametrize(
    ("cause", "missing"), [("float32", []), ("needs cache.gone, which", ["cache.gone"])]
)
def test_errors_come_before_the_thread_starts(cause, missing):
    model = SimpleNamespace(
        config=hf.LlamaConfig(), device=torch.device("cuda"), dtype=torch.float32
    )
    with pytest.raises((TypeError, RuntimeError), match=cause):
        batching._check(model, missing)


@pytest.mark.parametrize("name", ["position_bias", "sinks", "dropout"])
def test_what_the_cache_call_lacks_is_refused_by_name(name):
    q, mask = torch.zeros(1, 2, 4, 8), masks.Mask((1, 1, 4, 4), step=object())
    value = 0.5 if name == "dropout" else q[..., :1]
    with pytest.raises(ValueError, match=f"passes {name}, which"):
        attention.attend(torch.nn.Identity(), q, q, q, mask, **{name: value})


def test_a_layer_that_attends_twice_is_refused():
    config = hf.DiffLlamaConfig(**DECODER)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=NAME)
    results = model.generate_batch([[1]], greedy(), hf.ContinuousBatchingConfig(**OPTIONS))
    assert "attends twice" in results["req_0"].error


def test_other_masks_are_refused():
    mask = masks.Mask((1, 1, 4, 4), step=object())
    with pytest.raises(ValueError, match="only causal masks"):
        masks.make_mask(mask_function=lambda *_: True, attention_mask=mask, q_length=4, kv_length=4)
