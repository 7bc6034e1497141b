import json

import pytest

import tensorkiln as tk
from tensorkiln.runtime.devices.vta.hardware import Memory
from tensorkiln.targets.vta.layers import hardware_of

CONFIG = {
    "TARGET": "sim",
    "HW_VER": "0.0.2",
    "LOG_BATCH": 0,
    "LOG_BLOCK": 4,
    "LOG_INP_WIDTH": 3,
    "LOG_WGT_WIDTH": 3,
    "LOG_ACC_WIDTH": 5,
    "LOG_UOP_BUFF_SIZE": 15,
    "LOG_INP_BUFF_SIZE": 15,
    "LOG_WGT_BUFF_SIZE": 18,
    "LOG_ACC_BUFF_SIZE": 17,
}


def from_file(folder, text):
    (folder / "a config.json").write_text(text)
    return tk.Target({"kind": "vta", "config": str(folder / "a config.json")})


def test_the_default_has_vtas_own_buffers(tmp_path):
    target = from_file(tmp_path, "\ufeff" + json.dumps(CONFIG))
    assert target == tk.Target("vta")
    assert [hardware_of(target).entries(x) for x in Memory] == [8192, 1024, 2048, 2048, 2048, 2048]
    assert [hardware_of(target).entry_bytes(x) for x in Memory] == [4, 256, 16, 64, 16, 16]


def test_a_target_holds_the_files_values_and_not_its_name(tmp_path):
    assert str(from_file(tmp_path, json.dumps(CONFIG | {"LOG_BLOCK": 5}))) == "vta -log-block=5"


def test_instructions_that_a_design_lacks_are_options_and_keys(tmp_path):
    assert str(tk.Target("vta -acc8-load=1 -alu-mul=true -wide-shift=1")) == "vta"
    target = from_file(tmp_path, json.dumps(CONFIG | {"ALU_MUL": False, "WIDE_SHIFT": 1}))
    assert str(target) == "vta -alu-mul=0"
    assert (hardware_of(target).has_acc8_load, hardware_of(target).has_alu_mul) == (True, False)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"LOG_BLOCK": 9}, "WGT buffer of 262,144 bytes holds 1 entries"),
        ({"LOG_ACC_BUFF_SIZE": 18}, "holds 4,096 entries of 64, and a 128-bit instruction can"),
        ({"LOG_UOP_BUFF_SIZE": 16}, "can address 8,192"),
        ({"LOG_WGT_BUFF_SIZE": 19}, r"32 bits, and its indices need 11 \+ 11 \+ 11"),
        ({"LOG_WGT_WIDTH": 2}, "LOG_WGT_WIDTH is 2 and must be 3"),
        ({"LOG_BATCH": -1}, "log-batch takes a whole number"),
        ({"LOG_BATCH": True}, "log-batch takes a whole number"),
        ({"ALU_MULT": 0}, "Did you mean 'ALU_MUL'"),
        ({"LOG_BLOK": 4}, "Did you mean 'LOG_BLOCK'"),
    ],
)
def test_impossible_hardware_is_refused_with_its_reason(tmp_path, change, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        from_file(tmp_path, json.dumps(CONFIG | change))


@pytest.mark.parametrize(
    ("text", "words"), [("{", "line 1"), ("[]", "not a JSON object"), ("{}", "lacks LOG_BATCH")]
)
def test_a_bad_file_is_named(tmp_path, text, words):
    with pytest.raises(tk.TensorkilnError, match=f"a config.json is not a VTA .*{words}"):
        from_file(tmp_path, text)
    with pytest.raises(tk.TensorkilnError, match=r"Cannot read missing\.json"):
        tk.Target("vta -config=missing.json")
