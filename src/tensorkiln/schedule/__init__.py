"""Says how a tensor expression is computed, by checked and traced steps, and lowers it to loops."""

from tensorkiln.schedule.location_steps import (
    compute_at,
    consume_at,
    store_at,
    transform_layout,
    widen,
)
from tensorkiln.schedule.loop_steps import (
    annotate,
    fuse,
    parallel,
    partition,
    prefetch,
    prefetch_beyond,
    prefetch_lines,
    reorder,
    separate_init,
    split,
    tensorise,
    unroll,
    unswitch,
    vectorise,
)
from tensorkiln.schedule.lower import lower
from tensorkiln.schedule.stage_steps import (
    cache_read,
    cache_write,
    fuse_reduction,
    inline,
    precompute,
    precompute_stored,
    split_reduction,
)
from tensorkiln.schedule.state import Nest, Schedule
from tensorkiln.schedule.trace import replay
from tensorkiln.schedule.vocabulary import Vocabulary

MODULES = ("loop_steps", "location_steps", "stage_steps")
"""Those whose primitives are in the table that `trace.primitives` builds."""

__all__ = [
    "Nest",
    "Schedule",
    "Vocabulary",
    "annotate",
    "cache_read",
    "cache_write",
    "compute_at",
    "consume_at",
    "fuse",
    "fuse_reduction",
    "inline",
    "lower",
    "parallel",
    "partition",
    "precompute",
    "precompute_stored",
    "prefetch",
    "prefetch_beyond",
    "prefetch_lines",
    "reorder",
    "replay",
    "separate_init",
    "split",
    "split_reduction",
    "store_at",
    "tensorise",
    "transform_layout",
    "unroll",
    "unswitch",
    "vectorise",
    "widen",
]
