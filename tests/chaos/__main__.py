import argparse
import contextlib
import io
import sys

from tests.chaos import run

parser = argparse.ArgumentParser(description="Faults under load, on real processes.")
parser.add_argument("--seconds", type=int, default=300)
parser.add_argument("--seed", type=int, default=0, help="Decides the order and the victims.")
arguments = parser.parse_args()

logs = io.StringIO()
try:
    with contextlib.redirect_stdout(logs):
        report = run(arguments.seconds, arguments.seed)
except BaseException:
    print(logs.getvalue())
    raise
print(report if report.clean else f"{logs.getvalue()}\n{report}")
sys.exit(not report.clean)
