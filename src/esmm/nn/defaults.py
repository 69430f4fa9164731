"""Running PyTorch code under its default settings, whatever the calling program has chosen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from esmm.runtime.cores import was_forked


@contextmanager
def pytorch_defaults() -> Iterator[None]:
    """Gradients on, autocast off, and new tensors in float32 on the CPU.

    The caller's settings are restored afterwards. Only those that differ are touched, since a
    device context slows every operation, and the default dtype is shared by all threads.
    """
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        for device_type in "cpu", "cuda":
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if was_forked():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
