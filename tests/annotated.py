"""Spells small annotated modules, for the tests of the rules."""

import math
import re

MESHES = [(2,), (3,), (4,), (5,), (6,), (8,), (2, 2), (2, 3), (2, 4)]


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def module(mesh, arguments, results, body, more=""):
    """A port is a type and a spec such as `a,,bc`, or None for no sharding. The mesh's axes are a, b and c."""

    def port(type, spec):
        if spec is None:
            return type
        dims = ", ".join("{" + ", ".join(f'"{axis}"' for axis in dim) + "}" for dim in spec.split(","))
        return f"{type} {{sdy.sharding = #sdy.sharding<@mesh, [{dims}]>}}"

    axes = ", ".join(f'"{name}"={size}' for name, size in zip("abc", mesh))
    inputs = ", ".join(f"%x{i}: {port(*each)}" for i, each in enumerate(arguments))
    returned = ", ".join(f"%y{i}" for i in range(len(results)))
    return f"""module attributes {{mhlo.num_partitions = {math.prod(mesh)} : i32}} {{
      sdy.mesh @mesh = <[{axes}]>
      func.func @main({inputs}) -> ({", ".join(port(*each) for each in results)}) {{
        {body}
        return {returned} : {", ".join(type for type, _ in results)}
      }}
      {more}
    }}"""


def one_op(mesh, name, arguments, results, attributes="", region="", more=""):
    names = [", ".join(f"%{letter}{i}" for i in range(len(ports))) for letter, ports in zip("xy", (arguments, results))]
    types = [", ".join(type for type, _ in ports) for ports in (arguments, results)]
    body = f'{names[1]} = "{name}"({names[0]}) {region} {{{attributes}}} : ({types[0]}) -> ({types[1]})'
    return module(mesh, arguments, results, body, more)


def random_spec(rng, mesh, rank):
    dims = [""] * rank
    for axis in rng.sample("abc"[: len(mesh)], len(mesh)):
        dims[rng.randrange(rank)] += axis
    return ",".join(dims)


def collectives(partitioned):
    return re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)", str(partitioned))
