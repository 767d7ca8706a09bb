"""Teach shardpass a custom call: a 3-D FFT over pencils, in the manner of jaxDecomp.

The call takes a cube [Z, Y, X] whose first two dimensions are split, and gives its transform as [Y, X, Z], split in
the same way. `shardpass-opt --load examples/pencil_fft.py` registers the rule alone.
"""

import shardpass
from shardpass import DeviceCall, Tile


def transform_last(device: DeviceCall, tile: Tile) -> Tile:
    return device.op("fft", tile, fft_type="#stablehlo<fft_type FFT>", fft_length=f"array<i64: {tile.shape[-1]}>")


def pencil_fft(device: DeviceCall) -> Tile:
    """Transform the whole dimension, trade it for a split one, and turn that one to the end. Then do it again."""
    (tile,) = device.operands
    for factor in ("columns", "rows"):
        tile = device.all_to_all(transform_last(device, tile), factor, split=2, concat=1)
        tile = device.transpose(tile, (2, 0, 1))
    return transform_last(device, tile)


shardpass.register_custom_call("pencil_fft", "rows columns _ -> rows columns _", lower=pencil_fft)


def main() -> None:
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 8)
    devices = np.array(jax.devices("cpu"))
    call = jax.ffi.ffi_call("pencil_fft", jax.ShapeDtypeStruct((32, 64, 16), jnp.complex64))

    for name, grid in (("plain", devices.reshape(2, 4)), ("transposed", devices.reshape(2, 4).T)):
        pencils = NamedSharding(Mesh(grid, ("z", "y")), PartitionSpec("z", "y"))
        cube = jax.ShapeDtypeStruct((16, 32, 64), jnp.complex64, sharding=pencils)
        result = shardpass.partition(jax.jit(call, out_shardings=pencils).lower(cube).as_text())

        # No back end knows the call, so JAX's own transform is the reference.
        reference = jax.jit(lambda x: jnp.fft.fftn(x).transpose(1, 2, 0), out_shardings=pencils)
        shardpass.verify(reference.lower(cube).as_text(), result)
        costs = result.costs
        print(f"{name} mesh {grid.shape}: right, with {costs.collectives:.0f} collectives of {costs.bytes:,.0f} bytes")


if __name__ == "__main__":
    main()
