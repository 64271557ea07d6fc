"""vLLM's engine, scheduler and GPU model runner, on the CPU, from its wheel for CUDA.

Triton's interpreter runs the runner's own kernels. Importing this changes vLLM and torch for good,
so only a process of its own may.
"""

import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

import torch
from vllm import LLM
from vllm.config import CUDAGraphMode
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.worker.workspace import init_workspace_manager

TOKENS, REQUESTS = 32, 4  # of a batch, at most


def chosen_backend(platform, selected_backend, attn_selector_config, num_heads=None):
    """The CPU's platform ignores the user's choice. This checks it for an H100."""
    config = attn_selector_config._asdict()
    backend = selected_backend.get_class()
    assert not backend.validate_configuration(device_capability=DeviceCapability(9, 0), **config)
    return ".".join(backend.full_cls_name())


def capture(manager, create_forward_fn, *arguments, **options):
    """Like a graph, a replay has only the tensors and the numbers of the capture's batch."""
    for size in manager._capture_descs[CUDAGraphMode.FULL]:
        forward = partial(create_forward_fn(size), CUDAGraphMode.FULL)
        forward()
        manager.graphs[size] = SimpleNamespace(replay=forward)
    manager._graphs_captured = True


def linear(x, weight, bias=None, plain=torch.nn.functional.linear):
    """Few CPUs are quick in fp16."""
    return plain(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)


torch.nn.functional.linear = linear
CpuPlatform.get_attn_backend_cls = classmethod(chosen_backend)
CpuPlatform.support_static_graph_mode = classmethod(lambda platform: True)
CpuPlatform.get_global_graph_pool = lambda platform: None
# It would set the sizes of the graphs, and for MLA the chunks, to what the CPU's kernels can do.
CpuPlatform.check_and_update_config = classmethod(lambda platform, config: None)
torch.ops._C.init_cpu_memory_env = lambda nodes: None


@contextmanager
def engine(model, backend, graphs=False, layout=None, **options):
    """Gives the `LLM` and its model runner. With `graphs`, every batch is a padded replay."""
    compilation = {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "NONE"}
    if graphs:
        compilation |= {"cudagraph_mode": "FULL", "prefill_cudagraph_capture_token_sizes": [TOKENS]}
    usual = {"dtype": "float16", "block_size": 16, "max_model_len": 128}
    with patch.dict(os.environ, {"VLLM_KV_CACHE_LAYOUT": layout} if layout else {}):
        llm = LLM(
            model,
            attention_backend=backend,
            worker_cls="vllm.v1.worker.cpu_worker.CPUWorker",
            max_num_seqs=REQUESTS,
            max_num_batched_tokens=TOKENS,
            kv_cache_memory_bytes=2**25,
            num_gpu_blocks_override=48,
            async_scheduling=False,
            compilation_config=compilation,
            kernel_config={"enable_jit_warmup": False},
            **usual | options,
        )
        core = llm.llm_engine.engine_core
        runner = core.engine_core.model_executor.driver_worker.worker.model_runner
        try:
            if graphs:
                init_workspace_manager(runner.device)
                with patch("vllm.v1.worker.gpu.cudagraph_utils.CudaGraphManager.capture", capture):
                    runner.capture_model()
            yield llm, runner
        finally:
            core.shutdown()
