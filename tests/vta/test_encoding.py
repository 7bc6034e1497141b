"""Each pattern is written out from the field table, with the last field first."""

import pytest

from tensorkiln.runtime.devices.vta import isa
from tensorkiln.runtime.devices.vta.disassembler import describe
from tensorkiln.runtime.devices.vta.hardware import Vta
from tensorkiln.runtime.devices.vta.isa import MicroOp, VtaInstruction

DEFAULT = Vta.of({})
LOOPS = {"uop_bgn": 5, "uop_end": 8192, "iter_out": 3, "iter_in": 16383}
FACTORS = {"dst_factor_out": 1, "dst_factor_in": 2, "src_factor_out": 1024, "src_factor_in": 7}
LOOP_BITS = "11111111111111 00000000000011 10000000000000 0000000000101"
FACTOR_BITS = "00000000111 10000000000 00000000010 00000000001"
TILE = {"y_size": 3, "x_size": 256, "x_stride": 65535}
TILE_BITS = "1111111111111111 0000000100000000 0000000000000011"
PADS = {"y_pad_0": 1, "y_pad_1": 2, "x_pad_0": 4, "x_pad_1": 15}

CASES = [
    (
        VtaInstruction(
            0, pop_next=1, memory_type=2, sram_base=9, dram_base=1 << 31 | 6, **TILE, **PADS
        ),
        "10000000000000000000000000000110 0000000000001001 010 0 0 1 0 000",
        f"1111 0100 0010 0001 {TILE_BITS}",
        "LOAD INP sram=9 dram=2147483654 size=3x256 stride=65535 pad=1,2,4,15 pop_next",
    ),
    (
        VtaInstruction(1, pop_prev=1, push_prev=1, memory_type=4, dram_base=1, **TILE),
        "1 0000000000000000 100 0 1 0 1 001",
        TILE_BITS,
        "STORE OUT sram=0 dram=1 size=3x256 stride=65535 pop_prev push_prev",
    ),
    (
        VtaInstruction(2, push_next=1, **LOOPS, **FACTORS, wgt_factor_out=3, wgt_factor_in=513),
        f"{LOOP_BITS} 0 1 0 0 0 010",
        f"1000000001 0000000011 {FACTOR_BITS}",
        "GEMM uops=5:8192 loops=3x16383 dst=1,2 src=1024,7 wgt=3,513 push_next",
    ),
    (
        VtaInstruction(2, reset=1, **LOOPS),
        f"{LOOP_BITS} 1 0 0 0 0 010",
        "0",
        "GEMM reset uops=5:8192 loops=3x16383 dst=0,0",
    ),
    (
        VtaInstruction(4, **LOOPS, **FACTORS, alu_opcode=3, use_imm=1, imm=-2),
        f"{LOOP_BITS} 0 0 0 0 0 100",
        f"1111111111111110 1 011 {FACTOR_BITS}",
        "ALU SHR uops=5:8192 loops=3x16383 dst=1,2 imm=-2",
    ),
    (VtaInstruction(3, pop_next=1), "0 0 1 0 011", "0", "FINISH pop_next"),
]


def bits(text):
    return int(text.replace(" ", ""), 2)


@pytest.mark.parametrize(("instruction", "first", "second", "text"), CASES)
def test_an_instruction(instruction, first, second, text):
    data = bits(first).to_bytes(8, "little") + bits(second).to_bytes(8, "little")
    assert isa.encode(instruction, DEFAULT) == data
    assert isa.decode(data, DEFAULT) == instruction
    assert describe(isa.decode(data, DEFAULT)) == text


@pytest.mark.parametrize(
    ("options", "pattern"),
    [({}, "0000000011 00000000010 00000000001"), ({"log-block": 5}, "11 0000000010 0000000001")],
)
def test_a_micro_op(options, pattern):
    assert isa.encode_micro_op(MicroOp(1, 2, 3), Vta.of(options)) == bits(pattern)
    assert isa.decode_micro_op(bits(pattern), Vta.of(options)) == (1, 2, 3)


@pytest.mark.parametrize(
    ("opcode", "field", "value"), [(0, "x_pad_0", 16), (0, "dram_base", -1), (4, "imm", 32768)]
)
def test_a_value_never_spills_into_the_next_field(opcode, field, value):
    with pytest.raises(ValueError, match=field):
        isa.encode(VtaInstruction(opcode, **{field: value}), DEFAULT)
