"""shardpass between JAX and a back end that has no partitioner. See docs/plugins.md.

`prepare` is the step itself, `register` puts it in front of a PJRT plugin, and `partitioning` in front of JAX's own
clients. Importing this package does not import jax.
"""

from shardpass.pjrt.interposer import register
from shardpass.pjrt.jit import partitioning
from shardpass.pjrt.step import Prepared, prepare

__all__ = ["Prepared", "partitioning", "prepare", "register"]
