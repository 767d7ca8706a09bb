"""Build plugin.c, load it into JAX and run the sine on it. Only the plugin's child process imports the partitioner."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import cpu_plugin
import jax
import sine
from jax._src import xla_bridge

COMMAND = str(Path(sysconfig.get_path("scripts"), "shardpass-pjrt"))


def build(directory: Path) -> Path:
    include, source = (subprocess.check_output([COMMAND, what], text=True).strip() for what in ("include", "source"))
    library = directory / "example_plugin.so"
    sources = [Path(__file__).with_name("plugin.c"), source]
    flags = ["-shared", "-fPIC", "-pthread", f"-I{include}", f"-I{cpu_plugin.directory() / 'include'}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, *sources, "-o", library, "-ldl"], check=True)
    return library


def register(library: Path, backend: Path, devices: int) -> None:
    os.environ["EXAMPLE_BACKEND"] = str(backend)
    os.environ.setdefault("EXAMPLE_SERVER", COMMAND)
    xla_bridge.register_plugin("example", library_path=str(library), options={"cpu_device_count": devices})
    jax.config.update("jax_platforms", "example")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        register(build(Path(scratch)), cpu_plugin.directory() / "xla_cpu_pjrt.so", devices=4)
        sine.main()
