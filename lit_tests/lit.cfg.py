"""lit's configuration. RUN lines may use `shardpass-opt`, `filecheck`, `not`, `%python` and `%testdata`."""

import os
import shlex
import sys
import sysconfig

import lit.formats

config = globals()["config"]  # lit provides it
here = os.path.dirname(os.path.abspath(__file__))

config.name = "shardpass"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs", "Output"]
config.test_source_root = here
config.test_exec_root = globals()["lit_config"].params.get("output", here)

# The tools beside the Python that runs lit come first, so its environment need not be activated.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), config.environment["PATH"]])
config.environment["PYTHONUTF8"] = "1"
if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
config.environment["JAX_PLATFORMS"] = "cpu"
config.environment["OPENBLAS_NUM_THREADS"] = "1"  # lit already runs a test on each core

config.substitutions.append(("%python", shlex.quote(sys.executable)))
config.substitutions.append(("%testdata", shlex.quote(os.path.join(os.path.dirname(here), "testdata"))))
config.substitutions.append(
    (r"(?<![\w/.-])filecheck(?= )", shlex.join([sys.executable, os.path.join(here, "check.py")]))
)
