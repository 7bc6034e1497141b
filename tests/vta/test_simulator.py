from dataclasses import replace

import numpy as np
import pytest

from tensorkiln.base.dtypes import INT8
from tensorkiln.base.errors import DeviceError
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import (
    AluOp,
    MicroOp,
    Opcode,
    VtaInstruction,
    VtaModule,
    encode,
    encode_micro_op,
)
from tensorkiln.runtime.devices.vta.program import Program
from tensorkiln.runtime.devices.vta.simulator import Simulator
from tests.support.models import random
from tests.vta.models import built_kernel_of, layer, problem_of

HARDWARE = Vta.of({})
FINISH = VtaInstruction(Opcode.FINISH, pop_next=1)
IMAGE, WEIGHTS = random(2, 3, 16, dtype=np.int8), random(16, 16, dtype=np.int8)


class Bench:
    def __init__(self, **options):
        self.board = Simulator(Vta.of(options))

    def move(self, memory, array, **fields):
        """An instruction that loads the array, or stores over it."""
        address, size = self.board.allocate(array.nbytes), HARDWARE.entry_bytes(memory)
        self.board.write(address, array.tobytes())
        fields = {"y_size": 1, "x_size": array.nbytes // size} | fields
        opcode = Opcode.STORE if memory is Memory.OUT else Opcode.LOAD
        return VtaInstruction(opcode, memory_type=memory, dram_base=address // size, **fields)

    def micro_ops(self, *ops):
        words = [encode_micro_op(MicroOp(*op), HARDWARE) for op in ops]
        return self.move(Memory.UOP, np.array(words, np.uint32))

    def run(self, stream):
        address = self.board.allocate(16 * len(stream))
        self.board.write(address, b"".join(encode(each, HARDWARE) for each in stream))
        return self.board.run(address, len(stream))

    def stored(self, store):
        return np.frombuffer(self.board.read(16 * store.dram_base, 16 * store.x_size), np.int8)

    def product(self):
        """Of the image, in a border that makes it 3x5, and the weights."""
        loops = {"uop_end": 1, "iter_out": 3, "iter_in": 5, "dst_factor_out": 5, "dst_factor_in": 1}
        return [
            self.move(Memory.INP, IMAGE, y_size=2, x_size=3, x_stride=3, y_pad_0=1, x_pad_1=2),
            self.move(Memory.WGT, WEIGHTS, push_next=1),
            self.micro_ops((0,)),
            VtaInstruction(Opcode.GEMM, reset=1, **loops),
            VtaInstruction(
                Opcode.GEMM, pop_prev=1, push_next=1, src_factor_out=5, src_factor_in=1, **loops
            ),
            self.move(Memory.OUT, np.zeros(15 * 16, np.int8), pop_prev=1, push_prev=1),
            replace(FINISH),
        ]


def test_a_product_its_counters_and_its_cycles():
    bench = Bench()
    activity = bench.run(stream := bench.product())
    sums = np.pad(IMAGE, [(1, 0), (0, 2), (0, 0)]).astype(np.int32) @ WEIGHTS.T
    np.testing.assert_array_equal(bench.stored(stream[5]), sums.astype(np.int8).ravel())
    assert list(activity.counters.values()) == [96, 256, 0, 4, 240, 15, 0, 15]
    # The three loads share DRAM and hide the reset. Then come 15 micro-ops, and the store.
    assert activity.cycles == np.ceil((96 + 256 + 4) / 8 + 15 + 240 / 8)
    assert [x[1:] for x in activity.timeline if x.module == VtaModule.COMPUTE][:3] == [
        (0, 1, "LOAD UOP"),
        (1, 16, "RESET"),
        (44.5, 59.5, "GEMM"),
    ]


@pytest.mark.parametrize("op", AluOp)
@pytest.mark.parametrize("immediate", [None, 3, -2])
def test_the_alu(op, immediate):
    bench, left = Bench(), random(16, dtype=np.int8)
    right = np.arange(-8, 8, dtype=np.int32) if immediate is None else np.full(16, immediate)
    alu = VtaInstruction(Opcode.ALU, push_next=1, uop_end=1, iter_out=1, iter_in=1, alu_opcode=op)
    alu.use_imm, alu.imm = immediate is not None, immediate or 0
    loads = (
        bench.move(Memory.ACC8, left),
        bench.move(Memory.ACC, np.arange(-8, 8, dtype=np.int32), sram_base=1),
    )
    store = bench.move(Memory.OUT, left, pop_prev=1, push_prev=1)
    bench.run([*loads, bench.micro_ops((0, 1)), alu, store, FINISH])
    functions = min, max, int.__add__, lambda a, b: a >> b if b >= 0 else a << -b, int.__mul__
    expected = np.array(list(map(functions[op], left.tolist(), right.tolist())))
    np.testing.assert_array_equal(bench.stored(store), expected.astype(np.int8))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({1: {"push_next": 0}}, r"deadlock: no token will come for instruction 4 \(GEMM"),
        ({4: {"pop_prev": 0}}, r"instruction 4 \(GEMM.*hazard on INP.* instruction 0 \(LOAD INP"),
        ({0: {"push_next": 1}, 1: {"push_next": 0}}, "hazard on WGT"),
        ({5: {"pop_prev": 0}}, "hazard on ACC"),
        ({6: {"pop_next": 0}}, r"6 \(FINISH.*hazard on the end of the run.* instruction 5"),
        ({4: {"push_prev": 1}}, "Nothing pops the token of VTA instruction 4"),
        ({0: {"pop_prev": 1}}, "instruction 0 .* a queue that does not exist"),
        ({0: {"sram_base": 2034}}, "instruction 0 .* overruns the INP buffer.* entry 2048 of 2048"),
        ({4: {"wgt_factor_in": 256}}, "instruction 4 .* overruns the WGT buffer"),
        ({3: {"dst_factor_out": 1024}}, "instruction 3 .* overruns the ACC buffer"),
        ({3: {"uop_end": 8193}}, "instruction 3 .* overruns the UOP buffer"),
        ({5: {"x_size": 16}}, "instruction 5 .* outside every buffer in DRAM"),
        ({5: {"y_pad_0": 1}}, "without padding"),
        ({2: {"memory_type": 7}}, "nothing can be loaded"),
        ({3: {"uop_end": 2}}, "the destination of one of the two before it"),
        ({6: {"opcode": Opcode.ALU}}, "one FINISH"),
    ],
)
def test_a_fault_names_its_instruction(changes, words):
    bench = Bench()
    with pytest.raises(DeviceError, match=words):
        bench.run([replace(x, **changes.get(n, {})) for n, x in enumerate(bench.product())])


@pytest.mark.parametrize(
    ("option", "fields", "words"),
    [
        ("acc8-load", {}, r"1 \(LOAD ACC8.*cannot load int8"),
        ("alu-mul", {"alu_opcode": AluOp.MUL}, r"3 \(ALU MUL.*cannot multiply"),
        ("wide-shift", {"alu_opcode": AluOp.SHR}, r"3 \(ALU SHR.*shifts by -16 to 15"),
        ("wide-shift", {"alu_opcode": AluOp.SHR, "use_imm": 1, "imm": -17}, "shifts by"),
    ],
)
def test_an_instruction_that_the_design_lacks_is_refused(option, fields, words):
    def run(bench):
        amounts = bench.move(Memory.ACC, np.arange(1, 17, dtype=np.int32), sram_base=1)
        alu = VtaInstruction(Opcode.ALU, uop_end=1, iter_out=1, iter_in=1, **fields)
        loads = amounts, bench.move(Memory.ACC8, WEIGHTS[0]), bench.micro_ops((0, 1))
        bench.run([*loads, alu, VtaInstruction(Opcode.FINISH)])

    run(Bench())
    with pytest.raises(DeviceError, match=words):
        run(Bench(**{option: 0}))


def test_a_load_of_what_a_store_may_be_writing_is_a_hazard():
    bench = Bench()
    stream = bench.product()
    stream.insert(6, replace(stream[0], sram_base=100, dram_base=stream[5].dram_base))
    with pytest.raises(DeviceError, match="hazard on DRAM"):
        bench.run(stream)


def test_removing_any_one_token_from_a_compiled_stream_is_caught():
    problem = problem_of(layer((1, 32, 4, 4), (32, 32, 3, 3), INT8), "vta")
    tiling = {"rows": 2, "columns": 4, "filters": 1, "depth": 1, "threads": 2}
    program, bench = Program.from_bytes(built_kernel_of(problem, tiling).kernel.code), Bench()
    addresses = [bench.board.allocate(1 << 14) for _ in range(1 + max(program.bases))]
    bench.board.write(addresses[0], program.micro_ops)
    stream = replace(program, instructions=program.relocated(addresses, HARDWARE)).decoded(HARDWARE)
    bench.run(stream)

    tokens = []
    for module in VtaModule:
        for step, push, pop in ((1, "push_next", "pop_prev"), (-1, "push_prev", "pop_next")):
            ends = ((module, push), (module + step, pop))
            found = (
                [(n, flag) for n, x in enumerate(stream) if x.module == m and getattr(x, flag)]
                for m, flag in ends
            )
            tokens += zip(*found, strict=True)
    assert len(tokens) == 8 + 6 + 4 + 3
    for push, pop in tokens:
        for removed, words in (([push], "deadlock"), ([pop], "hazard"), ([push, pop], "hazard")):
            changes = {n: {flag: 0} for n, flag in removed}
            with pytest.raises(DeviceError, match=words):
                bench.run([replace(x, **changes.get(n, {})) for n, x in enumerate(stream)])
