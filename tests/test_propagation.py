"""Our propagation beside Shardy's, which jaxlib carries, on seeded random programs."""

import json
import random
import re
import subprocess
import sys

from jaxlib.mlir import ir

from shardpass.frontend.importer import import_module
from shardpass.graph.ops import CONSTRAINT, remove_dead_ops
from shardpass.mlir import compat, source
from shardpass.placement.devices import mesh_refs
from shardpass.placement.notation import sdy
from shardpass.placement.sharding import Mesh
from shardpass.solve.composites import composite_rule
from shardpass.solve.problem import Problem
from shardpass.solve.propagation import propagate
from shardpass.solve.signature import Signatures
from shardpass.target.target import Target

MESH = Mesh((("a", 2), ("b", 2), ("c", 2), ("d", 2)))
# A dimension is a string of indices, major first. Where each index keeps to its own axes, nothing conflicts.
SIZES = {"i": 4, "j": 2, "k": 16, "l": 8}
AXES = {"i": "ab", "j": "c", "k": "d", "l": ""}
MERGED = ("ij", "ik", "jk", "jl")


def size(dim):
    return SIZES[dim[0]] * (size(dim[1:]) if dim[1:] else 1)


def tensor(dims):
    return f"tensor<{''.join(f'{size(dim)}x' for dim in dims)}f32>"


class Generator:
    """Writes one op on each line, so that a line names a value in both tools' output."""

    def __init__(self, seed, conflicts):
        self.rng, self.conflicts = random.Random(seed), conflicts
        self.arguments, self.lines, self.callees, self.values, self.count = [], [], [], [], 0

    def sharding(self, dims):
        rng, unused, spelled = self.rng, list("abcd"), []
        for dim in dims:
            if self.conflicts:
                axes = rng.sample(unused, min(len(unused), size(dim) // 2, rng.choice((0, 1, 1, 2))))
            else:
                axes = list("".join(AXES[index] for index in dim))[: rng.choice((0, 1, 3, 3))]
            unused = [axis for axis in unused if axis not in axes]
            entries = [f'"{axis}"' for axis in axes] + ["?"] * (rng.random() < 0.65)
            spelled.append(f"{{{', '.join(entries)}}}" + (rng.choice(("", "", "p1", "p2")) if entries else ""))
        barred = f', replicated={{"{rng.choice(unused)}"}}' if unused and rng.random() < 0.15 else ""
        return f"<@m, [{', '.join(spelled)}]{barred}>"

    def port(self, dims, share):
        stated = f" {{sdy.sharding = #sdy.sharding{self.sharding(dims)}}}"
        return tensor(dims) + stated * (self.rng.random() < share)

    def name(self):
        self.count += 1
        return f"%v{self.count}"

    def value(self, dims):
        """One that exists, or else a new argument."""
        known = [name for name, own in self.values if own == dims]
        if known and self.rng.random() < 0.5:
            return self.rng.choice(known)
        name = self.name()
        self.arguments.append(f"{name}: {self.port(dims, 0.6)}")
        return name

    def emit(self, text, dims):
        self.lines.append(f"{(name := self.name())} = {text}")
        self.values.append((name, dims))
        return name

    def region(self, dims, *arguments):
        """One or two steps, and the value that they make."""
        outer, self.values = self.values, [*self.values, *((name, dims) for name in arguments)]
        start = arguments[0] if arguments else self.value(dims)
        last = self.emit(f"stablehlo.add {start}, {self.value(dims)} : {tensor(dims)}", dims)
        self.step(nested=True)
        if self.values[-1][1] == dims:
            last = self.values[-1][0]
        else:  # the two tools drop different dead ops
            self.lines.pop()
        self.values = outer
        return last

    def step(self, nested=False):
        rng = self.rng
        x, dims = self.values[-1] if nested else rng.choice(self.values[-3:])
        type, spare = tensor(dims), [index for index in SIZES if index not in "".join(dims)]
        d = rng.randrange(len(dims))
        rest = dims[:d] + dims[d + 1 :]
        kinds = "add add sine transpose dot dot reduce broadcast reshape constraint barrier"
        match rng.choice((kinds if nested else f"{kinds} group call loop branch").split()):
            case "add":
                self.emit(f"stablehlo.add {x}, {self.value(dims)} : {type}", dims)
            case "transpose":
                order = rng.sample(range(len(dims)), len(dims))
                new = tuple(dims[d] for d in order)
                self.emit(f"stablehlo.transpose {x}, dims = {order} : ({type}) -> {tensor(new)}", new)
            case "dot" if spare:
                other = dims[d], rng.choice(spare)
                types = f"({type}, {tensor(other)}) -> {tensor(new := (*rest, other[1]))}"
                self.emit(
                    f"stablehlo.dot_general {x}, {self.value(other)}, contracting_dims = [{d}] x [0] : {types}", new
                )
            case "reduce" if rest:
                head = f"stablehlo.reduce({x} init: %zero) applies stablehlo.add across dimensions = [{d}]"
                self.emit(f"{head} : ({type}, tensor<f32>) -> {tensor(rest)}", rest)
            case "broadcast" if spare:
                new = (*dims, rng.choice(spare))
                self.emit(
                    f"stablehlo.broadcast_in_dim {x}, dims = {[*range(len(dims))]} : ({type}) -> {tensor(new)}", new
                )
            case "reshape" if dims[d] in MERGED or "".join(dims[d : d + 2]) in MERGED:
                merged = (*dims[:d], "".join(dims[d : d + 2]), *dims[d + 2 :])
                new = (*dims[:d], *dims[d], *dims[d + 1 :]) if dims[d] in MERGED else merged
                self.emit(f"stablehlo.reshape {x} : ({type}) -> {tensor(new)}", new)
            case "constraint":
                self.emit(f"sdy.sharding_constraint {x} {self.sharding(dims)} : {type}", dims)
            case "barrier":
                direction = rng.choice(("FORWARD", "BACKWARD", "NONE"))
                self.emit(f"sdy.propagation_barrier {x} allowed_direction={direction} : {type}", dims)
            case "group":
                members = [self.emit(f"stablehlo.cosine {each} : {type}", dims) for each in (x, self.value(dims))]
                self.lines += [f"sdy.sharding_group {member} group_id={self.count} : {type}" for member in members]
            case "call":
                callee, types = f"@f{len(self.callees)}", f"({type}, {type}) -> {type}"
                body = f"%r = stablehlo.multiply %x, %y : {type}  return %r : {type}"
                self.callees.append(f"func.func private {callee}(%x: {type}, %y: {type}) -> {type} {{ {body} }}")
                self.emit(f"call {callee}({x}, {self.value(dims)}) : {types}", dims)
            case "loop":
                carried, condition = self.name(), "cond { stablehlo.return %go : tensor<i1> }"
                made = self.emit(f"stablehlo.while({carried} = {x}) : {type} {condition} do {{", dims)
                self.values.pop()
                self.lines.append(f"stablehlo.return {self.region(dims, carried)} : {type} }}")
                self.values.append((made, dims))
            case "branch":
                made = self.emit('"stablehlo.case"(%index) ({', dims)
                self.values.pop()
                self.lines.append(f"stablehlo.return {self.region(dims, x)} : {type} }}, {{")
                self.lines.append(f"stablehlo.return {self.region(dims)} : {type} }}) : (tensor<i32>) -> {type}")
                self.values.append((made, dims))
            case _:
                self.emit(f"stablehlo.sine {x} : {type}", dims)

    def module(self):
        dims = tuple(self.rng.sample(sorted(SIZES), 2))
        self.values.append((self.value(dims), dims))
        for _ in range(self.rng.randint(3, 10)):
            self.step()
        code = "\n".join(self.lines)
        ends = [(name, dims) for name, dims in self.values if len(re.findall(rf"{name}\b", code)) < 2]
        ends = ends or self.values[-1:]
        return "\n".join(
            [
                f"module {{ sdy.mesh @m = {sdy.format_mesh(MESH).removeprefix('#sdy.mesh')}",
                "func.func @main(%zero: tensor<f32>, %go: tensor<i1>, %index: tensor<i32>,",
                ",\n".join(self.arguments),
                f") -> ({', '.join(self.port(dims, 0.4) for _, dims in ends)}) {{",
                code,
                f"return {', '.join(name for name, _ in ends)} : {', '.join(tensor(dims) for _, dims in ends)} }}",
                *self.callees,
                "}",
            ]
        )


def spelled(dims):
    """Unsplit dimensions are left out, so that a missing sharding equals a replicated one."""
    return " ".join(f"{d}:{ref.name}({ref.pre_size}){ref.size}" for d, refs in enumerate(dims) for ref in refs)


def line_of(location):
    """Only for the ops of @main itself."""
    return location.start_line if isinstance(location, ir.FileLineColLoc) else None


def ours(text):
    """The layouts of @main's values, by line and result number."""
    graph = import_module(source.read(text))
    remove_dead_ops(graph.functions[0].body)
    problem = Problem(graph.functions[0], Signatures(graph.devices, Target(), composite_rule))
    propagate(problem)
    found = {}
    for value, edge in problem.edges.items():
        if value.op is not None and value.op.name != CONSTRAINT and (line := line_of(value.op.loc)):
            found[f"{line}#{value.op.results.index(value)}"] = spelled(map(mesh_refs, edge.layout.dims))
    return found


def shardys(text):
    module = ir.Module.parse(text, compat.new_context())
    compat.run_mlir_passes(module, "sdy-propagation-pipeline")
    symbols = {op.attributes["sym_name"].value: op.operation for op in module.body.operations}
    meshes = {name: sdy.parse_mesh(str(op.attributes["mesh"])) for name, op in symbols.items() if op.name == "sdy.mesh"}
    found = {}

    def visit(op):
        if op.name.startswith("stablehlo.") and (line := line_of(op.location)):
            stated = "sdy.sharding" in op.attributes
            shardings = sdy.parse_per_value(str(op.attributes["sdy.sharding"]), meshes) if stated else ()
            for i in range(len(op.results)):
                found[f"{line}#{i}"] = spelled(dim.axes for dim in shardings[i].dims) if shardings else ""
        return ir.WalkResult.ADVANCE

    symbols.get("main", module.operation).walk(visit)
    return found


def compared(texts):
    """For each program, both layouts of each value. Shardy's passes can abort, so they run in a child process."""
    child = subprocess.run([sys.executable, __file__], input=json.dumps(texts), capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    pairs = zip(map(ours, texts), json.loads(child.stdout))
    return [{key: (own[key], theirs[key]) for key in own if key in theirs} for own, theirs in pairs]


def differences(values):
    return {key: pair for key, pair in values.items() if pair[0] != pair[1]}


def test_without_conflicts_every_layout_is_shardys():
    texts = [Generator(seed, conflicts=False).module() for seed in range(300)]
    results = compared(texts)
    assert sum(bool(own) for values in results for own, _ in values.values()) > 1000
    for text, values in zip(texts, results):
        assert not differences(values), text


def test_with_conflicts_nearly_every_layout_is_shardys():
    results = compared([Generator(seed, conflicts=True).module() for seed in range(300)])
    agreeing = 1 - sum(len(differences(values)) for values in results) / sum(map(len, results))
    assert agreeing >= 0.95


if __name__ == "__main__":
    json.dump([shardys(text) for text in json.load(sys.stdin)], sys.stdout)
