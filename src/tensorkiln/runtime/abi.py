"""Defines the contract between generated code and the runtime. It is part of the package format.

A package's code exports four C functions::

    void   *tk_pool_create(int64_t threads);    /* starts no thread yet; NULL if out of memory */
    void    tk_pool_start(void *pool);          /* optional; absent from format 1 */
    void    tk_pool_destroy(void *pool);        /* joins the workers; safe after fork */
    int64_t tk_run(int64_t *context, int64_t *frame);

A pool belongs to one loaded model and its weights: it also holds what libraries have prepared.
Its workers start at `tk_pool_start` or at the first parallel loop in each process, with the CPU
affinity of the calling thread. They compute in the floating-point mode of each call's caller.

`tk_run` returns 0, `STOPPED`, or the number (from 1) of an entry in the manifest's `failures`.

A *context* holds the state of one call at a time: the words of `Context`, then a (pointer,
capacity) pair for each of the manifest's `slots`. It starts zeroed but for `POOL`, `WEIGHTS`,
`DRAWS`, `ENTROPY` and `WATCH`.
Generated code fills a slot with memory from the C allocator, and keeps it for the next call; the
runtime `free`s it with the context. Any number of contexts may share a pool and run at once: a
call that finds the pool busy runs on its own thread.

A *frame* describes the tensors of one call. For each input and then each output it has a data
pointer followed by one word per dimension. Data is dense, row-major and aligned to its element.
The caller fills in the inputs, and the pointer of each output that has no `slot`. For an output
with a slot, `tk_run` fills in the pointer and dimensions, and the caller may take the memory over
by zeroing that slot's two words.

State that grows in place is the exception. Its input and its output lie in the `layout` that the
manifest gives, padded to whole blocks. If the caller puts the address of a `Holder` in the output's
pointer, the input's data is the holder's, and is extended there. With a null pointer, it is copied
to the output's slot.

A package for a device imports one function from the runtime::

    void tk_device(int64_t *context, int64_t *request);

A request is a word of `Request` and then its operands. The caller sets `DEVICE_STATUS` to -1, and
the runtime replaces that with 0, or with the number of a failure, once it has done what was asked.
Requests take effect in order. The manifest's `device_slots` hold the device's addresses, which
only requests may use, though offsets may be added to them.

A package whose manifest says `drives_device` defines that function itself, and exports one to call
in place of `tk_run`, which may also return `DEVICE_FAILED`::

    int64_t tk_device_run(int64_t *context, int64_t *frame);

Words of the device's own precede its context. Its frame ends with a `Residence` for each input and
then each output. An output with a slot that is wanted on the device is left in its `device_slot`.
"""

from enum import IntEnum

RUN = "tk_run"
POOL_CREATE = "tk_pool_create"
POOL_START = "tk_pool_start"
POOL_DESTROY = "tk_pool_destroy"
DEVICE = "tk_device"
DEVICE_RUN = "tk_device_run"

OPENMP = "libgomp.so.1"
"""A package that needs this library runs its own parallel loops on OpenMP's threads too."""

ALIGNMENT = 64
"""The weights, and every buffer that generated code allocates, start on such a boundary."""

DETAIL_WORDS = 4

STOPPED = -2
"""The status of a call that its `Watch` has ended. The context and the pool serve as before."""
DEVICE_FAILED = -3

STREAM = -1
"""If a package drives its device, this word before a context names the queue that work goes to."""
IN_PLACE_ALIGNMENT = 16
"""A device uses the caller's tensor where it lies only if that is on such a boundary."""


class Context(IntEnum):
    """Names the positions of the 64-bit words of a context."""

    POOL = 0
    WEIGHTS = 1
    THREADS = 2
    """How many threads the current call may use. Set by `tk_run`."""
    LAUNCHES = 3
    """Kernels run through this context so far."""
    CLOCK = 4
    """Null, or where to add up nanoseconds and launches: a pair for each of `Manifest.calls`."""
    FAILED_CHECK = 5
    """Set by a kernel that met bad data, to the number (from 1) of its check. Or `STOPPED`."""
    LAP_START = 6
    """When the kernel being timed began."""
    DRAWS = 7
    """Counts the tensors of random numbers drawn. Contexts must start far apart, to draw others."""
    DETAILS = 8
    """`DETAIL_WORDS` numbers that a failure's message quotes."""
    ENTROPY = 12
    """Any number. It decides the random numbers for which the model gives no seed."""
    DEVICE_WEIGHTS = 13
    """Where the device has its copy of the weights."""
    DEVICE_STATUS = 14
    WATCH = 15
    """Null, or the address of a `Watch`. Code of format 1 ignores it."""
    SLOTS = 16


class Holder(IntEnum):
    """Names the positions of the 64-bit words through which a caller keeps a growing tensor."""

    ADDRESS = 0
    CAPACITY = 1
    """Zeros, or a private anonymous mapping. A call may replace it, and the caller unmaps it."""
    SAVED = 2
    ORIGIN = 3
    COPY = 4
    """A call that overwrites old rows first copies `SAVED` bytes from the offset `ORIGIN` to the
    offset `COPY`, so that the caller can put them back if it fails."""


class Watch(IntEnum):
    """Names the positions of the 64-bit words through which a long call asks whether to go on."""

    THREAD = 0
    """The `pthread_t` whose calls ask. It is 0 while `FUNCTION` runs."""
    FUNCTION = 1
    """An `int64_t (*)(void)`, called a few times a second. Any result but 0 stops the call."""
    DUE = 2
    """Generated code keeps the time of the next question here."""


class Residence(IntEnum):
    """Says where the caller has an input, or wants an output."""

    HOST = 0
    DEVICE = 1
    DEVICE_COPIED = 2
    """On the device, but kernels use a copy of it at an address that stays the same."""


class Request(IntEnum):
    RESERVE = 0
    """A slot and a size: replaces the slot's memory."""
    UPLOAD = 1
    DOWNLOAD = 2
    COPY = 3
    """Each takes a destination, a source and a size. A download reports any check that failed."""
    LAUNCH = 4
    """A position among `Manifest.calls` and one among its `programs`, the blocks of each entry,
    and then the program's pointers and words."""

    # Only a package that drives its device makes the rest.
    FEED = 5
    """An upload from memory that stays as it is until the device has finished the call."""
    ENTER_LIBRARY = 6
    LEAVE_LIBRARY = 7
    """They enclose a library's call. The second takes a position among `Manifest.calls`, and the
    number of failures that precede the library's own."""
    SUBMIT = 8
    """Ends the launches that are the same in every run, which the device may replay as one."""
