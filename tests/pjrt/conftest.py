"""JAX fixes its back ends once a process, so what needs a plugin runs in a child, many checks at a time."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


class Children:
    def start(self, script, *arguments, **environment):
        inherited = {key: value for key, value in os.environ.items() if key not in ("JAX_PLATFORMS", "XLA_FLAGS")}
        path = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
        return subprocess.Popen(
            [sys.executable, HERE / script, *map(str, arguments)],
            env={**inherited, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, child):
        """The JSON on the child's last line. The time limit only ends a deadlock."""
        try:
            output, errors = child.communicate(timeout=900)
        finally:
            child.kill()
        assert child.returncode == 0, errors[-4000:]
        return json.loads(output.splitlines()[-1])

    def run(self, script, *arguments, **environment):
        return self.finish(self.start(script, *arguments, **environment))


@pytest.fixture(scope="session")
def children():
    return Children()


@pytest.fixture(scope="session")
def cpu_plugin():
    spec = importlib.util.find_spec("xla_plugins") and importlib.util.find_spec("xla_plugins.xla_cpu_pjrt")
    if not spec:
        pytest.skip("needs xla-cpu-pjrt")
    return Path(spec.origin).with_name("xla_cpu_pjrt.so")


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles sources to a shared library."""

    def compile_library(*arguments, compiler="cc"):
        if not shutil.which(compiler):
            pytest.skip(f"needs {compiler}")
        library = tmp_path_factory.mktemp("library") / "library.so"
        flags = ["-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([compiler, *flags, *arguments, "-o", library, "-ldl"], check=True)
        return library

    return compile_library


@pytest.fixture(scope="session")
def foreign_backend(build, cpu_plugin):
    return build(HERE / "foreign_backend.c", "-isystem", cpu_plugin.with_name("include"))
