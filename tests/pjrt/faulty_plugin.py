"""XLA's CPU plugin, at $FAULTY_INNER, behind a compiler with the faults that $FAULTS names."""

import ctypes
import os
import re

from shardpass import ShardpassError
from shardpass.mlir.source import Trusted, read
from shardpass.pjrt import abi
from shardpass.pjrt.table import Table

WHOLE_AXES = ("[[0, 1], [2, 3]]", "[[0, 2], [1, 3]]")


def fixed_mesh(text):
    if any(groups not in WHOLE_AXES for groups in re.findall(r"replica_groups = dense<(.*?)>", text)):
        raise ShardpassError("this group is no axis")
    return text


def crashes_on_all_to_all(text):
    return os.abort() if "stablehlo.all_to_all" in text else text


def gathers_backwards(text):
    """In groups of two."""
    pattern = r'(all_gather".*replica_groups = dense<)\[\[(\d), (\d)\], \[(\d), (\d)\]\]'
    return re.sub(pattern, r"\1[[\3, \2], [\5, \4]]", text)


def sums_bf16_as_maxima(text):
    return re.sub(r"stablehlo.add( %arg\d+, %arg\d+ : tensor<bf16>)", r"stablehlo.maximum\1", text)


def minimum_is_maximum(text):
    return re.sub(r"stablehlo.minimum( %arg\d+, %arg\d+ : tensor<\w+>)", r"stablehlo.maximum\1", text)


def ids_are_zero(text):
    return text.replace("stablehlo.partition_id :", "stablehlo.constant dense<0> :")


def knows_no_channels(text):
    if "channel_handle" in text:
        raise ShardpassError("unknown attribute")
    return text


def capsule():
    table = Table(os.environ["FAULTY_INNER"])

    def compile(args):
        text = str(read(Trusted(abi.Program.from_address(args.program).code.read())))
        for fault in os.environ["FAULTS"].split():
            text = globals()[fault](text)
        code, spelled = text.encode(), b"mlir"
        program = abi.Program(ctypes.sizeof(abi.Program), None, abi.SizedPointer.of(code), abi.SizedPointer.of(spelled))
        given, args.program = args.program, ctypes.addressof(program)
        error = table.call(abi.Slot.CLIENT_COMPILE, args)
        args.program = given
        return error

    table.override(abi.Slot.CLIENT_COMPILE, abi.ClientCompileArgs, compile)
    return table.capsule()
