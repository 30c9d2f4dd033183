"""On a GPU, a step is hundreds of small kernels that take longer to launch than to run."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 3  # in which the optimiser and the libraries allocate their persistent buffers


class CudaGraphRunner:
    """Calls a function of CUDA tensors with fixed shapes, and after the warm-up replays it as one graph."""

    def __init__(self, function: Callable[..., dict[str, Tensor]], device: torch.device) -> None:
        self._function, self._device, self._call_count = function, device, 0
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        self._call_count += 1
        with torch.cuda.device(self._device):
            if self._call_count <= _WARM_UP_CALLS:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    outputs = self._function(*inputs)
                torch.cuda.current_stream().wait_stream(self._stream)
                return outputs
            if self._call_count == _WARM_UP_CALLS + 1:
                self._inputs = [tensor.clone() for tensor in inputs]
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._outputs = self._function(*self._inputs)
            for static_input, tensor in zip(self._inputs, inputs, strict=True):
                static_input.copy_(tensor)
            self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}
