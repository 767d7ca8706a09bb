"""`2 * sin(x)` on a 2 x 2 mesh, through a plugin whose back end has no partitioner."""

import cpu_plugin
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def main() -> None:
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))
    data = np.linspace(0, 10, 512 * 512, dtype=np.float32).reshape(512, 512)
    x = jax.device_put(data, NamedSharding(mesh, PartitionSpec("x", "y")))

    y = 2 * jnp.sin(x)

    print(f"result {y.shape}, sharded {y.sharding.spec}")
    for shard in y.addressable_shards:
        print(f"  device {shard.device.id} holds {shard.data.shape}")
    np.testing.assert_allclose(y, 2 * np.sin(data), atol=1e-5)
    print("the values are NumPy's")


if __name__ == "__main__":
    cpu_plugin.register(devices=4)
    main()
