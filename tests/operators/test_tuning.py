"""Tuning on a simulated GPU, whose kernels take the times that a test gives them."""

import json
import multiprocessing
import shutil
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.heuristics.forward import all_forward_tiles
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.operators import tuning, tuning_file
from cute_kernels.operators.api import operator_for
from cute_kernels.runtime import cache, compiler, plans, timing
from cute_kernels.runtime.gpu import TARGETS, current_gpu, forced_arch
from tests.support.simulated_gpu import SimulatedGpu

GPU = TARGETS["sm_90"]
SAMPLE = Path(__file__).with_name("tuning_v1.json")
ATTENTION = ck.AttentionConfig(heads=2, dim=64, causal=True)


class Card:
    """The kernels that `is_fast` picks take half the time of the others."""

    def __init__(self, monkeypatch):
        self.simulated, self.is_fast = SimulatedGpu(monkeypatch), lambda kernel: False
        monkeypatch.setattr(timing, "REPLAY_US", 20)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        monkeypatch.setattr(plans, "gpu_for", lambda device: GPU)
        monkeypatch.setattr(compiler, "order", lambda *_: None)  # as if the cache had them all
        monkeypatch.setattr(compiler, "_launchers", {})
        monkeypatch.setattr(compiler, "_load", lambda kernel, *_: lambda *_: self._run(kernel))

    def _run(self, kernel):
        self.simulated.launch(10 if self.is_fast(kernel) else 20, kernel)

    def launched(self, function, *inputs):
        self.simulated.launched.clear()
        function(*inputs)
        return list(self.simulated.launched)


@pytest.fixture
def card(monkeypatch):
    with forced_arch(None):  # which also drops the plans
        yield Card(monkeypatch)


def qkv(tokens=100):
    return [torch.zeros(1, tokens, 2, 64, dtype=torch.bfloat16)] * 3


def causal(*inputs):
    return ck.flash_attention(*inputs, causal=True)


def prefer_another_tile(card):
    (rule,) = card.launched(causal, *qkv())
    other = next(tile for tile in all_forward_tiles(GPU, 64, 64) if tile != rule.tile)
    card.is_fast = lambda kernel: kernel.tile == other
    return rule, other


def test_size_classes_stay_as_version_1_defines_them():
    classes = [tuning.size_class(size) for size in (0, 1, 2, 3, 4, 5, 7, 9, 13, 4096, 4097, 6145)]
    assert classes == [0, 1, 2, 3, 4, 6, 8, 12, 16, 4096, 6144, 8192]


def test_the_winner_is_kept_and_serves_its_class_of_sizes(card, tuned):
    _, other = prefer_another_tile(card)
    assert card.launched(operator_for(ATTENTION, GPU, tune=True), *qkv())[-1].tile == other
    (entry,) = json.loads(tuned.read_text())["entries"]
    assert entry.pop("choice")["tile"]["queries"] == other.queries
    assert entry == {
        "card": "Simulated GPU",
        "operator": "attention",
        "config": {"heads": 2, "dim": 64, "causal": True},
        "sizes": {"batch": 1, "q_len": 128, "k_len": 128},
        "microseconds": {"best": 10, "rule": 20},
    }
    later = operator_for(ATTENTION, GPU, tune=True)
    assert [kernel.tile for kernel in card.launched(later, *qkv(120))] == [other]
    assert len(card.launched(later, *qkv(129))) > 1
    assert len(tuning_file.read()["entries"]) == 2


def test_only_a_tuned_operator_takes_the_winner(card):
    rule, other = prefer_another_tile(card)
    op = operator_for(ATTENTION, GPU, tune=True)
    op(*qkv())
    assert card.launched(causal, *qkv()) == [rule]
    assert card.launched(operator_for(ATTENTION, GPU), *qkv()) == [rule]
    (in_training,) = card.launched(op, *[x.clone().requires_grad_() for x in qkv()])
    assert in_training.tile == other


def test_another_card_is_tuned_anew(card, monkeypatch):
    operator_for(ATTENTION, GPU, tune=True)(*qkv())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Another GPU")
    operator_for(ATTENTION, GPU, tune=True)(*qkv())
    assert [x["card"] for x in tuning_file.read()["entries"]] == ["Simulated GPU", "Another GPU"]


def test_a_gemm_is_tuned_among_its_compiled_kernels(card):
    call = GemmProblem(
        512, 512, 512, 1, ("bfloat16",) * 2, "bfloat16", True, False, False, "rows", True
    )
    rule = search.choose(GPU, call).kernel
    other = next(way.kernel for way in search.ranked(GPU, call) if way.kernel != rule)
    card.is_fast = other.__eq__
    op, a = operator_for(ck.GemmConfig(), GPU, tune=True), torch.zeros(512, 512).bfloat16()
    timed = card.launched(op, a, a)
    assert timed[-1] == other and rule in timed
    assert card.launched(operator_for(op.config, GPU, tune=True), a, a) == [other]
    assert card.launched(ck.matmul, a, a) == [rule]


def test_a_call_with_one_candidate_is_not_timed(card, tuned):
    op = operator_for(ck.AttentionConfig(heads=1, dim=256, dropout_p=0.5), GPU, tune=True)
    assert len(card.launched(op, *[torch.zeros(1, 99, 1, 256).bfloat16()] * 3)) == 1
    assert not tuned.exists()


def test_tuning_draws_no_random_numbers(card):
    states = []
    for tune in False, True:
        torch.manual_seed(0)
        operator_for(ck.AttentionConfig(heads=2, dim=64, dropout_p=0.5), GPU, tune)(*qkv())
        states.append(torch.get_rng_state())
    assert torch.equal(*states)


def test_tuning_during_a_capture_is_refused(card, monkeypatch):
    op = operator_for(ATTENTION, GPU, tune=True)
    op(*qkv())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert len(card.launched(op, *qkv())) == 1
    with pytest.raises(RuntimeError, match="call the operator at these sizes before"):
        op(*qkv(300))


@pytest.fixture
def sample(tuned):
    tuned.parent.mkdir()
    shutil.copy(SAMPLE, tuned)
    return json.loads(SAMPLE.read_text())


def test_a_version_1_file_gives_its_tiles_or_the_rules(card, tuned, sample):
    """The sample stands for users' files, so it must never be edited to pass."""
    stored = sample["entries"][0]["choice"]["tile"]
    op, a = operator_for(ATTENTION, GPU, tune=True), torch.zeros(512, 512).bfloat16()
    shipped = [t for t in all_forward_tiles(GPU, 64, 64) if stored.items() <= vars(t).items()]
    (rule,) = card.launched(causal, *qkv())
    assert [kernel.tile for kernel in card.launched(op, *qkv())] == (shipped[:1] or [rule.tile])
    assert card.launched(op, *qkv(200)) == card.launched(causal, *qkv(200))  # never shipped
    assert len(card.launched(operator_for(ck.GemmConfig(), GPU, tune=True), a, a)) == 1
    assert tuned.read_bytes() == SAMPLE.read_bytes()


def test_a_field_newer_than_the_entry_does_not_unseat_it():
    assert tuning.matches({"tile": {"m": 64}}, {"tile": {"m": 64, "new": 1}, "newer": 2})
    assert not tuning.matches({"tile": {"m": 64, "gone": 1}}, {"tile": {"m": 64}})


def test_rewriting_keeps_all_that_is_unknown(card, tuned, sample):
    tuned.chmod(0o640)
    operator_for(ATTENTION, GPU, tune=True)(*qkv(1000))
    document = json.loads(tuned.read_text())
    assert document["entries"].pop()["sizes"]["q_len"] == 1024
    assert document == sample and tuned.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged: it is not JSON"),
        (SAMPLE.read_bytes()[:500], "damaged: it is not JSON"),
        (b"\xff\xfe\xfa", "damaged: it is not JSON"),
        (b"[]", 'damaged: it has no "version"'),
        (b'{"version": 1, "entries": [3]}', 'damaged: its "entries"'),
        (b'{"version": 2, "entries": {}}', "has version 2.*upgrade"),
    ],
)
def test_an_unreadable_file_is_named_and_left_alone(tuned, content, message):
    tuned.parent.mkdir()
    tuned.write_bytes(content)
    with pytest.raises(ValueError, match=f"{tuned}.*{message}"):
        ck.compile(ATTENTION, "sm_90", tune=True)
    with pytest.raises(ValueError, match=message):
        tuning_file.add({"card": "any"}, {})
    assert tuned.read_bytes() == content


def test_processes_lose_no_entry_and_agree_on_a_shared_one():
    context = multiprocessing.get_context("fork")
    start, winners = context.Barrier(6), context.SimpleQueue()

    def write(process):
        start.wait()
        winners.put(tuning_file.add({"card": "shared"}, {"choice": process})["choice"])
        for entry in range(5):
            tuning_file.add({"card": f"{process}-{entry}"}, {})
            tuning_file.read()

    processes = [context.Process(target=write, args=(i,)) for i in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 6
    assert len({winners.get() for _ in processes}) == 1
    assert len(tuning_file.read()["entries"]) == 31


def test_the_file_is_not_in_the_cache(monkeypatch):
    for name in tuning_file.VARIABLE, "XDG_DATA_HOME", "XDG_CACHE_HOME", "CUTE_KERNELS_CACHE_DIR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/home/someone")
    assert tuning_file.path() == Path("/home/someone/.local/share/cute_kernels/tuning.json")
    assert cache.folder() not in tuning_file.path().parents


def tuned_on_the_gpu(config, inputs):
    op = operator_for(config, current_gpu(0), tune=True)
    result = op(*inputs)
    (entry,) = tuning_file.read()["entries"]
    assert entry["card"].startswith(torch.cuda.get_device_name())
    assert 0 < entry["microseconds"]["best"] <= entry["microseconds"]["rule"]
    assert torch.equal(operator_for(config, current_gpu(0), tune=True)(*inputs), result)
    return result


@pytest.mark.gpu
@pytest.mark.slow
def test_a_tuned_gemm_is_right(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_CANDIDATES", 6)
    a, b = torch.randint(-2, 3, (2, 512, 512), device="cuda").bfloat16()
    with forced_arch("sm_86"):  # which has the fewest kernels to try
        result = tuned_on_the_gpu(ck.GemmConfig(), (a, b))
    assert torch.equal(result, (a.double() @ b.double()).bfloat16())


@pytest.mark.gpu
def test_a_tuned_attention_is_right():
    if len(all_forward_tiles(current_gpu(0), 64, 64)) < 2:
        pytest.skip("this GPU has one tile")
    inputs = torch.randn(3, 4, 1000, 2, 64, device="cuda").bfloat16().unbind()
    result = tuned_on_the_gpu(ATTENTION, inputs)
    exact = ck.reference.flash_attention(*[x.double() for x in inputs], causal=True)
    assert (result - exact).abs().max() <= 2 * (causal(*inputs) - exact).abs().max()


def test_a_file_that_cannot_be_written_costs_one_warning(card, tmp_path, monkeypatch, caplog):
    (tmp_path / "in the way").touch()  # unlike a mode, this stops root too
    monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(tmp_path / "in the way/tuning.json"))
    _, other = prefer_another_tile(card)
    op = operator_for(ATTENTION, GPU, tune=True)
    for tokens in 100, 200:
        card.launched(op, *qkv(tokens))
        assert [kernel.tile for kernel in card.launched(op, *qkv(tokens))] == [other]
    (warning,) = caplog.messages
    assert "cannot keep tuned choices" in warning and "CUTE_KERNELS_TUNING_FILE" in warning
