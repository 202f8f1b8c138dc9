"""Making Triton's interpreter reject what a GPU would not forgive, and making it faster."""

import dataclasses

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves


def instrument_interpreter():
    """Make it an error to access memory outside the tensors that a kernel was launched with.

    So is writing an address twice in one launch, which on a GPU is a race.
    """
    from triton.runtime import interpreter

    address_ranges = []
    written_addresses = []
    patched_modules = set()
    copy_arguments = interpreter.GridExecutor._init_args_hst
    restore_arguments = interpreter.GridExecutor._restore_args_dev
    patch_language = interpreter._patch_lang

    def start_launch(executor, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        address_ranges[:] = map(get_address_range, tensors)
        written_addresses[:] = [np.empty(0, np.uint64)]
        patched_modules.clear()
        return copy_arguments(executor, args, kwargs)

    def finish_launch(executor, *args):
        assert np.diff(np.sort(np.concatenate(written_addresses))).all(), "an address is written twice"
        return restore_arguments(executor, *args)

    def patch_language_once(function):
        """The interpreter repeats this in every call of a device function, which takes most of its time."""
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def add_bounds_check(name, mask_index):
        access_memory = getattr(interpreter.InterpreterBuilder, name)

        def access_checked(builder, *args):
            addresses = args[0].data[np.broadcast_to(args[mask_index].data, args[0].data.shape).astype(bool)]
            if addresses.size:
                first = int(addresses.min())
                last = int(addresses.max())
                assert any(first in each and last in each for each in address_ranges), f"{name} is out of bounds"
            if name == "create_masked_store":
                written_addresses.append(addresses)
            return access_memory(builder, *args)

        setattr(interpreter.InterpreterBuilder, name, access_checked)

    interpreter.GridExecutor._init_args_hst = start_launch
    interpreter.GridExecutor._restore_args_dev = finish_launch
    # The interpreter computes each integer operation twice for this, and reports nothing without TRITON_DEBUG.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = patch_language_once
    add_bounds_check("create_masked_load", mask_index=1)
    add_bounds_check("create_masked_store", mask_index=2)


def get_address_range(tensor):
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last_offset + 1) * tensor.itemsize)
