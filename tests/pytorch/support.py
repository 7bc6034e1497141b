import copy

import torch
from torch.utils._pytree import tree_leaves


def compiled(module, **settings):
    return torch.compile(module, backend="tensorkiln", **settings)


def assert_matches(found, expected):
    """Holds floats to the usual error of 1e-4 of the largest magnitude, and the rest exactly."""
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        is_float = torch.is_tensor(theirs) and theirs.is_floating_point() and theirs.numel()
        bound = 1e-4 * float(theirs.abs().max()) if is_float else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


def check(function, *inputs, **settings):
    """Compares the results with eager PyTorch's, and what becomes of the inputs."""
    twins = copy.deepcopy(inputs)
    found = compiled(function, fullgraph=True, **settings)(*inputs)
    assert_matches((found, inputs), (function(*twins), twins))
    return found
