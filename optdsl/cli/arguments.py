"""The command line's flags and help. Nothing heavy is imported here."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from typing import Any

SOLVED, UNSOLVED, BAD_INPUT = range(3)

_EXIT = "exit status: 0 optimal or stationary, 1 any other status, 2 bad input"
_OVERVIEW = f"""\
a model file, lasso.opt:
  data A[m, n], b[m]
  param tau = 0.1*linf(A.T@b)
  var x[n]
  minimize 0.5*sumsq(A@x - b) + tau*l1(x)

examples:
  optdsl solve lasso.opt --data problem.npz --set tau=2
  optdsl explain lasso.opt --data problem.npz
  optdsl path lasso.opt --data problem.npz --over tau --cv 5 --plot cv.png
  optdsl solve --help

{_EXIT}"""
_SOLVE = f"""\
examples:
  optdsl solve lasso.opt --data problem.npz --set tau=2 --out fit.csv
  optdsl solve lasso.opt --data A=features.csv --data b=target.npy --json
  optdsl solve logistic.opt --data X,y=train.svm.gz --tol 1e-8 --time-limit 60

{_EXIT}"""
_EXPLAIN = """\
examples:
  optdsl explain lasso.opt --data problem.npz
  optdsl explain lasso.opt --data problem.npz --solver fista --code"""

_PATH = f"""\
examples:
  optdsl path lasso.opt --data problem.npz --over tau --plot path.png --out path.csv
  optdsl path lasso.opt --data problem.npz --over tau --values 10,1,0.1
  optdsl path genes.opt --data T=genes.csv --over tau --cv 5 --out fit.json --plot cv.png
  optdsl path genes.opt --data T=genes.csv --over tau --cv 5 --pick 1se --bootstrap 100

{_EXIT}"""
_PREDICT = """\
examples:
  optdsl predict genes.opt --data T=train.csv --fit fit.json --new T=test.csv
  optdsl predict lasso.opt --data problem.npz --new A=more.npy --let fitted --out fitted.csv"""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: Any, **also_unused: Any) -> None:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"optdsl {version('optdsl')}")
        except PackageNotFoundError:
            print("optdsl, from a checkout that is not installed")
        parser.exit()


def _number(kind: type, accepts: Callable[[float], bool], wanted: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not (math.isfinite(number) and accepts(number) and kind(number) == number):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return int(text) if kind is int and text.isdecimal() else kind(number)

    return convert


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name or not value:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE with no spaces around the =, not {text!r}")
    return name, value


def _add_command(commands: Any, name: str, purpose: str, examples: str, own_flags: Any = None) -> Any:
    """A command with the flags that all share. Returns its group of output flags."""
    parser = commands.add_parser(
        name,
        help=purpose,
        description=f"{purpose.capitalize()}.",
        usage="%(prog)s MODEL [--data FILE | --data NAME=FILE]... [--set NAME=VALUE]... [options]",
        epilog=examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", metavar="MODEL", help="the model's .opt file")
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="FILE binds every array of an .npz or .mat file by name, or fills the data that is lacking; "
        "NAME=FILE binds one array or table (.npy, CSV, Excel, Parquet, Matrix Market, an image); "
        "X,y=FILE binds a LIBSVM file's features and labels; "
        "a quoted pattern such as 'parts/*.npz' is one data set split by rows",
    )
    repeated = {"action": "append", "default": [], "type": _assignment, "metavar": "NAME=VALUE"}
    add("--set", **repeated, help="give a param a number or a list: tau=0.1, 'w=[1, 2, inf]'")
    add = parser.add_argument_group("solver").add_argument
    whole = _number(int, lambda number: number >= 0, "a whole number, 0 or more")
    add("--solver", default="auto", metavar="NAME", help="auto (the default), or one that explain lists")
    add(
        "--tol",
        type=_number(float, lambda number: 0 < number < 1, "a number between 0 and 1"),
        metavar="T",
        help="the relative accuracy that optimal stands for (default 1e-6)",
    )
    add("--max-iter", type=whole, metavar="N", help="stop after N iterations")
    add(
        "--time-limit",
        type=_number(float, lambda number: number >= 0, "a number of seconds"),
        metavar="SECONDS",
        help="stop after this long, with the best point so far",
    )
    threads = _number(int, lambda number: number >= 1, "a whole number, 1 or more")
    add("--threads", type=threads, metavar="N", help="use at most N threads")
    add("--cluster", metavar="ADDRESS", help="run on the workers of this Dask scheduler: tcp://host:8786")
    add("--seed", type=whole, default=0, metavar="N", help="for random orders and randn (default 0)")
    add("--option", **repeated, help="one of the solver's own settings, which explain lists")
    if own_flags:
        own_flags(parser.add_argument_group(name).add_argument)
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
    return output


def _numbers(text: str) -> list[float]:
    try:
        return [float(item) for item in text.strip("[] ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, such as 1,0.1,0.01") from None


def _folds(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdecimal() else text


def _path_flags(add: Callable[..., Any]) -> None:
    positive = _number(int, lambda number: number >= 1, "a whole number, 1 or more")
    share = _number(float, lambda number: 0 < number < 1, "a number between 0 and 1")
    add("--over", required=True, metavar="NAME", help="the param to vary")
    add(
        "--values",
        type=_numbers,
        metavar="V,V,...",
        help="by default, down from the least that zeroes the fit",
    )
    add("--count", type=positive, default=100, metavar="N", help="values in the default grid (100)")
    add("--ratio", type=share, metavar="R", help="of its smallest value to its largest (0.01 or 0.001)")
    add(
        "--cv",
        type=_folds,
        metavar="FOLDS",
        help="cross-validate: a count, or data that labels each row's fold",
    )
    add(
        "--pick",
        choices=("best", "1se"),
        help="refit at the best value, or the simplest within a standard error",
    )
    add("--score", metavar="LET", help="what to average on held-out rows, in place of the model's loss")
    add("--groups", metavar="DATA", help="keep rows with one label in one fold, as in --groups T.patient")
    add("--stratify", metavar="DATA", help="balance these labels over the folds; classes are by default")
    add("--rows", metavar="NAME", help="the size or data whose rows are split, where that is not evident")
    add("--bootstrap", type=positive, metavar="N", help="with --cv, how often N resamples select each entry")


def _predict_flags(add: Callable[..., Any]) -> None:
    add("--new", action="append", required=True, metavar="[NAME=]FILE", help="new rows, named as in --data")
    add("--fit", metavar="FILE", help="a saved result; without it, the model is solved first")
    add("--let", metavar="NAME", help="what to evaluate; by default `let prediction`, or the loss's argument")


def build_parser() -> argparse.ArgumentParser:
    """Each command is run by the function of its name in `commands`."""
    parser = argparse.ArgumentParser(
        prog="optdsl",
        description="Solve the optimisation problems of data analysis, written as they read on paper.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        dest="command", required=True, title="commands", metavar="COMMAND", prog="optdsl"
    )
    output = _add_command(commands, "solve", "solve a model, and print or save the result", _SOLVE)
    output.add_argument(
        "--out",
        metavar="FILE",
        help="save the result as .json, .npz or .csv, or its image as .png, .jpg or .tif",
    )
    output.add_argument(
        "--plot", metavar="FILE", help="draw the convergence and the solution (.png, .svg, .pdf)"
    )
    output.add_argument("--start", metavar="FILE", help="begin from a saved result")
    output.add_argument("--checkpoint", metavar="FILE", help="save progress there, and resume from it")
    output = _add_command(
        commands, "path", "solve at many values of a param, and cross-validate", _PATH, _path_flags
    )
    output.add_argument(
        "--out", metavar="FILE", help="save the path or, with --cv, the refit (.json, .npz, .csv)"
    )
    output.add_argument("--table", metavar="FILE", help="with --cv, save the path and its scores too")
    output.add_argument("--plot", metavar="FILE", help="draw the coefficient paths and the validation curve")
    output = _add_command(
        commands, "predict", "evaluate a fitted model on new rows", _PREDICT, _predict_flags
    )
    output.add_argument("--out", metavar="FILE", help="save the predictions as .csv")
    output = _add_command(commands, "explain", "show how a model would be solved, and why", _EXPLAIN)
    output.add_argument("--code", action="store_true", help="also show the generated module")
    output.add_argument("--plot", metavar="FILE", help="race the eligible solvers, and draw their progress")
    return parser
