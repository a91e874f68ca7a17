"""Configurations that only a timing can pick: stores by TMA, and early dependent launches."""

import pytest
from forcing import assert_pass_exact, list_configs, make_layer, run_pass, simulate_small_device

from fastconv import testing
from fastconv.bench.sass import read_cubin
from fastconv.planning.device import H100
from fastconv.runtime import context


def find_config_name(case, tensors, device_properties, option, pass_="forward"):
    return next(
        c.name
        for c in list_configs(case.params, tensors, pass_, device_properties)
        if option in c.name
    )


@pytest.mark.parametrize("option", ["store2", "store4", "early"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_they_are_right(device, channels_last, option):
    case = make_layer(
        (3, 64, 9, 40), (72, 64, 1, 1), activation="relu", channels_last=channels_last
    )
    tensors = case.make_tensors(device)
    with simulate_small_device(device) as device_properties:
        for pass_ in ("forward", "input_grad"):
            assert_pass_exact(
                case.params,
                tensors,
                pass_,
                find_config_name(case, tensors, device_properties, option, pass_),
            )


@pytest.mark.parametrize(
    ("channels_last", "option", "opcode"),
    [(False, "store2", "UTMASTG"), (True, "store4", "UTMASTG"), (True, "early", "PREEXIT")],
)
def test_they_compile_to_what_they_say_without_faults(channels_last, option, opcode):
    case = make_layer((8, 128, 64, 64), (512, 128, 1, 1), channels_last=channels_last)
    tensors = case.make_tensors("cpu", fill=False)
    name = find_config_name(case, tensors, H100, option)
    with testing.dry_run(90) as launches, context.override(chooser=lambda *_: name):
        run_pass(case.params, tensors, "forward")
    code = read_cubin(launches[0].cubin)
    assert any(op.startswith(opcode) for op in code.opcodes)
    assert not code.spill_bytes and not code.may_race
