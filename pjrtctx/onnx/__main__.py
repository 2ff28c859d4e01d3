"""Runs a program with pjrtctx in the place of ONNX Runtime, in its subprocesses too."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from pjrtctx._types.errors import Error
from pjrtctx.onnx import install

parser = argparse.ArgumentParser("python -m pjrtctx.onnx", description=__doc__)
parser.add_argument("--target", help="run every session there, such as cpu or cuda")
parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
parser.add_argument("program", help="the script, or the module's name")
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own arguments")
options = parser.parse_args()
if not options.m and not Path(options.program).exists():
    parser.error(f"there is no script {options.program!r}")
try:
    install(options.target)
except Error as error:
    parser.error(str(error))
folders = [str(Path(__file__).absolute().with_name("_site")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
os.environ["PJRTCTX_ONNX_TARGET"] = options.target or ""
sys.argv = [options.program, *options.arguments]
if options.m:
    runpy.run_module(options.program, run_name="__main__", alter_sys=True)
else:
    sys.path[0] = str(Path(options.program).absolute().parent)
    runpy.run_path(options.program, run_name="__main__")
