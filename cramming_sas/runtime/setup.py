"""Setting up the process for training."""

from typing import NamedTuple, Self

from ..config.schema import Settings
from .compilation import Compiler
from .device import DeviceContext
from .distributed import DistributedContext


class ExecutionMode(NamedTuple):
    """One way to run a training step."""

    backend: str
    is_compiled: bool = False  # with torch.compile, which the kernels do not need
    use_cuda_graphs: bool = False

    def __str__(self) -> str:
        compilation = [] if self.backend == "triton" else ["compiled" if self.is_compiled else "uncompiled"]
        return ", ".join([f"backend={self.backend}", *compilation, *["with CUDA graphs"] * self.use_cuda_graphs])


EAGER_MODE = ExecutionMode("torch")


class Runtime(NamedTuple):
    device: DeviceContext
    distributed: DistributedContext
    compiler: Compiler

    def with_mode(self, mode: ExecutionMode) -> Self:
        compile_setting = self.compiler.mode if mode.is_compiled else "false"
        return self._replace(compiler=Compiler(compile_setting, self.device.torch_device, mode.use_cuda_graphs))


def build_runtime(settings: Settings) -> Runtime:
    distributed = DistributedContext()
    device = DeviceContext(distributed.torch_device, settings.precision)
    use_cuda_graphs = device.is_cuda and settings.compile != "false"
    return Runtime(device, distributed, Compiler(settings.compile, device.torch_device, use_cuda_graphs))
