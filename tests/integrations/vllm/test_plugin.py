"""The plugin in vLLM's registry, and what the backends refuse. Each check has its own process."""

import pkgutil
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from cute_kernels.integrations.vllm import plugin

ROOT = Path(__file__).parents[3]
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")

LOADED = """
import pickle, sys, pytest, torch, vllm
from vllm.config import AttentionConfig
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends
before = {x.name: x.value for x in backends}
load_general_plugins()
"""


def run(source, **options):
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode()[-4000:]


def test_the_project_declares_the_plugin_and_its_versions():
    project = (ROOT / "pyproject.toml").read_text()
    (entry,) = re.findall(r'"vllm.general_plugins"]\n\w+ = "(.*)"', project)
    assert pkgutil.resolve_name(entry) is plugin.register
    (versions,) = re.findall(r'^vllm = \["vllm(.*)"]', project, re.MULTILINE)
    assert SpecifierSet(versions) == plugin.VERSIONS
    assert f"`vllm{versions}`" in (ROOT / "docs/vllm.md").read_text()


@needs_vllm
def test_loading_adds_two_names_and_nothing_else():
    run(f"""{LOADED}
from cute_kernels.integrations.vllm import register
register()
after = {{x.name: x.value for x in backends}}
assert after.keys() - before.keys() == {{"CUTE_KERNELS", "CUTE_KERNELS_MLA"}}
assert before.items() <= after.items() and not any(x.is_overridden() for x in backends)
assert AttentionConfig().backend is None and not torch.cuda.is_initialized()
ours = [x for x in sys.modules if x.startswith("cute_kernels.integrations.vllm.")]
assert ours == ["cute_kernels.integrations.vllm.plugin"] and "cutlass" not in sys.modules
for name in after.keys() - before.keys():
    assert AttentionConfig(backend=name.lower()).backend.get_class().get_name() == name
""")


@needs_vllm
def test_a_spawned_process_reads_the_choice_before_it_loads_plugins(tmp_path):
    path = str(tmp_path / "config")
    run(f"{LOADED}pickle.dump(AttentionConfig(backend='CUTE_KERNELS'), open({path!r}, 'wb'))")
    run(f"import pickle; assert pickle.load(open({path!r}, 'rb')).backend.name == 'CUTE_KERNELS'")


@needs_vllm
def test_another_version_is_refused_only_when_a_backend_is_chosen():
    run(f"""{LOADED}
for vllm.__version__ in "0.35.0", "0.37.0rc1", "1.0.0", "dev":
    with pytest.raises(ImportError, match="need vllm>=0.36,<0.37, but this is vLLM"):
        backends.CUTE_KERNELS.get_class()
vllm.__version__ = "0.36.1rc1.dev5+cpu"
assert backends.CUTE_KERNELS_MLA.get_class().is_mla()
del backends.register
sys.modules["cute_kernels.integrations.vllm"].register()
""")


@needs_vllm
def test_what_is_not_served_is_refused_by_name():
    run("import tests.integrations.vllm.refusals as x; x.check()")
