"""What users wrote or saved with a release still works. `write.py` made each release's folder."""

import inspect
import pkgutil
import shutil
from pathlib import Path
from zipfile import ZipFile

import pytest
import torch

import cute_kernels as ck
from cute_kernels.integrations.transformer_engine import DotProductAttention
from cute_kernels.runtime.gpu import forced_arch
from tests.compat import write
from tests.operators.test_tuning import Card

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/schemas.txt"))
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def lines(pattern):
    found = [line for path in HERE.glob(pattern) for line in path.read_text().splitlines()]
    return sorted({line for line in found if not line.startswith("#")})


def name_of(line):
    return line.partition("(")[0]


def unpickled(release, name):
    return torch.load(release / f"{name}.pickle", weights_only=False)


@pytest.mark.parametrize("text", lines("**/*schemas.txt"), ids=name_of)
def test_an_op_only_gains_arguments_at_its_end(text):
    """An exported program may pass any argument by position."""
    then, now = torch._C.parse_schema(text), write.schemas()[name_of(text)]
    arguments, _, returns = text.rpartition(") -> ")
    assert str(now).startswith((f"{arguments}, ", f"{arguments}) -> "))
    assert str(now).endswith(f") -> {returns}")
    assert all(added.has_default_value() for added in now.arguments[len(then.arguments) :])


def test_every_op_is_pinned():
    pinned = set(map(name_of, lines("**/*schemas.txt")))
    new = [str(schema) for name, schema in write.schemas().items() if name not in pinned]
    assert not new, "add these to tests/compat/unreleased_schemas.txt"


@pytest.mark.parametrize(
    "path", sorted(HERE.glob("*/*.pt2")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_an_exported_program_gives_the_same_results(path):
    program = torch.export.load(path)
    inputs, _ = program.example_inputs
    module, expected = program.module(), torch.load(path.with_name("programs.pt"))[path.stem]
    torch.manual_seed(0)
    torch.testing.assert_close(module(*inputs), expected)


@releases
def test_the_programs_hold_every_op_of_their_release(release):
    programs = b""
    for path in release.glob("*.pt2"):
        with ZipFile(path) as archive:
            programs += b"".join(map(archive.read, archive.namelist()))
    names = [name_of(line).replace("::", ".") for line in lines(f"{release.name}/schemas.txt")]
    assert [name for name in names if f"torch.ops.{name}.default".encode() not in programs] == []


@releases
@pytest.mark.parametrize("name", write.USES)
def test_a_pickle_gives_the_same_results(release, name):
    x, results = torch.load(release / "uses.pt")
    torch.testing.assert_close(write.USES[name](unpickled(release, name), x), results[name])


@releases
@pytest.mark.parametrize(("name", "config"), write.configs().items(), ids=write.configs())
def test_a_pickled_config_is_the_same_key(release, name, config):
    loaded = unpickled(release, name)
    assert loaded == config and hash(loaded) == hash(config)


@releases
def test_pickled_functions_are_todays(release):
    """A pickled model may hold one as an attribute."""
    functions = unpickled(release, "functions")
    assert functions == {name: getattr(ck, name) for name in functions}


@releases
def test_an_int4_state_dict_is_the_same_weight(release):
    state, (x, results) = torch.load(release / "int4_state.pt"), torch.load(release / "uses.pt")
    model = torch.nn.ModuleDict({"weight": ck.Int4Weight(4, 32, 32)})
    model.load_state_dict(state)
    for weight in model.weight, ck.Int4Weight.from_state_dict(state, "weight."):
        torch.testing.assert_close(write.USES["int4_weight"](weight, x), results["int4_weight"])


@releases
@pytest.mark.parametrize("name", write.TUNED)
@pytest.mark.parametrize(
    ("variable", "value"),
    [("CUTE_KERNELS_TUNING_FILE", "cute_kernels/tuning.json"), ("XDG_DATA_HOME", "")],
)
def test_a_tuning_file_still_chooses(release, name, variable, value, tmp_path, monkeypatch):
    (tmp_path / "cute_kernels").mkdir()
    file = Path(shutil.copy(release / "tuning.json", tmp_path / "cute_kernels"))
    monkeypatch.delenv("CUTE_KERNELS_TUNING_FILE", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / value))
    tuned, untuned = unpickled(release, name), unpickled(release, name)
    untuned.tune = False
    with forced_arch(None):  # which also drops the simulated card's plans
        card = Card(monkeypatch)
        (chosen,), (rule,) = (card.launched(op, *write.TUNED[name]) for op in (tuned, untuned))
    assert chosen != rule
    assert file.read_bytes() == (release / "tuning.json").read_bytes()


@pytest.mark.parametrize("line", lines("*/names.txt"), ids=name_of)
def test_a_public_name_takes_the_same_calls(line):
    name, _, parameters = line.partition("(")
    module, _, attribute = name.partition(":")
    exported = getattr(pkgutil.resolve_name(module), "__all__", None)
    assert exported is None or attribute.partition(".")[0] in exported
    value = pkgutil.resolve_name(name)
    assert callable(value) == bool(parameters)
    if parameters:
        released = eval(f"lambda {parameters[:-1]}: None", {"torch": torch})
        check_extends(*(inspect.signature(x).parameters for x in (value, released)))


def check_extends(now, then):
    def outline(parameters):
        return [(x.name, x.kind, x.default) for x in parameters]

    assert outline(x for x in now.values() if x.name in then) == outline(then.values())
    positional = [x.name for x in then.values() if x.kind < x.KEYWORD_ONLY]
    assert list(now)[: len(positional)] == positional
    for added in (x for x in now.values() if x.name not in then):
        variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert variadic or added.default is not added.empty, added


@pytest.mark.parametrize("line", lines("*/commands.txt"), ids=lambda line: line.split()[0])
def test_a_command_keeps_its_flags(line):
    name, *flags = line.split()
    assert set(flags) <= set(write.flags(name))


DRY_RUN = "compile", "--dry-run", "--target", "sm_90", "--attention", "heads=2 dim=64"


@pytest.mark.parametrize(
    ("variable", "below"), [("CUTE_KERNELS_CACHE_DIR", ""), ("XDG_CACHE_HOME", "cute_kernels")]
)
def test_a_variable_places_the_cache(variable, below, tmp_path, monkeypatch):
    monkeypatch.delenv("CUTE_KERNELS_CACHE_DIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert write.command(*DRY_RUN).endswith(f" {tmp_path / below}\n")


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89"])
def test_a_variable_chooses_the_kernels(arch, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUTE_KERNELS_ARCH", raising=False)
    native = write.command(*DRY_RUN)
    with forced_arch(arch):
        forced = write.command(*DRY_RUN)
    monkeypatch.setenv("CUTE_KERNELS_ARCH", arch)
    assert write.command(*DRY_RUN) == forced != native


@pytest.mark.parametrize(("value", "deterministic"), [("0", True), ("1", False)])
def test_transformer_engines_variable_is_read(value, deterministic, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", value)
    assert DotProductAttention(2, 32).deterministic is deterministic
