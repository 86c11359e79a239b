"""The tcwork command."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from tcwork.kinds import KINDS, kind_named
from tcwork.model.errors import BadInput, TcworkError
from tcwork.model.experiment import Experiment
from tcwork.model.fields import parse_pairs
from tcwork.model.spelling import printable
from tcwork.model.version import __version__

_FAILED, _BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141
_SCRIPT_HELP = "A script's own arguments go after --. It is stopped when enough is known, and changes no file."
_FILE_NAME = re.compile(
    r"[\w~./\\-][\w ./\\()-]{0,200}\.(?:txt|log|csv|tsv|json|gz|sqlite|out|\w+-rep)|[~.]*/[\w./-]{1,200}", re.I
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--", 2) if words[:1] in (["tune"], ["audit"]) and "--" in words[2:] else len(words)
    arguments, extra = parser.parse_known_args(words[:end])
    arguments.script_args = words[end + 1 :]
    if arguments.command not in (_lab, _run, _check) and extra:
        hint = ". A script's own arguments go after --" if arguments.command in (_tune, _audit) else ""
        parser.error(f"unrecognized arguments: {' '.join(extra)}{hint}")
    arguments.extra = extra
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # µ and × must not break a narrow encoding
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _show(f"tcwork: {message}", sys.stderr)
            return int(arguments.command(arguments))
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (TcworkError, OSError) as error:
        _show(f"tcwork: {error}", sys.stderr)
        return _BAD_INPUT if isinstance(error, BadInput) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED


def parse_experiment(kind: str, words: Sequence[str]) -> Experiment:
    experiment: Experiment = kind_named(kind).experiment(" ".join(words))
    return experiment


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tcwork", description="Why GPU code does or does not run on Tensor Cores.")
    parser.add_argument("--version", action="version", version=f"tcwork {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    lab = commands.add_parser("lab", help="open the workbook in JupyterLab", epilog="Other options go to JupyterLab.")
    lab.add_argument(
        "--dir", type=_path, default=Path("workbook"), help="the folder for your copies (default: workbook)"
    )
    lab.set_defaults(command=_lab)

    commands.add_parser("doctor", help="what this machine can run").set_defaults(command=_doctor)

    run = commands.add_parser(
        "run", help="one experiment", epilog=_field_help(), formatter_class=argparse.RawTextHelpFormatter
    )
    run.add_argument("kind", help=", ".join(KINDS))
    run.add_argument("fields", nargs="*", metavar="field=value")
    run.add_argument("--gpu", help="answer for another GPU, such as T4 or 8.6, from a recording or the rules")
    form = run.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object")
    form.add_argument("--code", action="store_true", help="print the standalone program, or the cuDNN calls")
    run.set_defaults(command=_run)

    audit = commands.add_parser(
        "audit", help="where the GPU time of a script or a profile goes, and what would save it", epilog=_SCRIPT_HELP
    )
    audit.add_argument(
        "file",
        type=_path,
        help="a .py file, a notebook, a trace, a profiler's table or export, or - for standard input",
    )
    audit.set_defaults(command=_audit)

    tune = commands.add_parser("tune", help="make a script faster, and print the edits as a diff", epilog=_SCRIPT_HELP)
    tune.add_argument("script", type=_path, help="a .py file or a notebook")
    tune.add_argument("--compile", action="store_true", help="also try torch.compile, which can take minutes")
    tune.add_argument("--budget-s", type=float, default=60, help="seconds, beyond the script's start-ups (default: 60)")
    tune.set_defaults(command=_tune)

    explain = commands.add_parser("explain", help="an error, a cuDNN log, kernel names or a profile")
    explain.add_argument("text", nargs="+", help="the text, a file that holds it, or - for standard input")
    explain.set_defaults(command=_explain)

    check = commands.add_parser("check", help="run your own matmul kernel and find its faults; needs no GPU")
    check.add_argument("file", type=_path, help="CUDA source, a .py file of Triton, or - for standard input")
    check.add_argument("options", nargs="*", metavar="option=value", help="as for %%%%cuda, such as m=64 block=16,16")
    check.set_defaults(command=_check)
    for command in (audit, tune, explain, check):
        command.add_argument("--json", action="store_true", help="print one JSON object")

    record = commands.add_parser("record", help="record the workbook on this GPU; resumes where it stopped")
    record.add_argument(
        "--out", type=_path, default=Path("recordings"), help="the folder for the file (default: recordings)"
    )
    record.add_argument("--quick", action="store_true", help="only what the lessons, exercises and presets need")
    record.set_defaults(command=_record)

    bench = commands.add_parser("bench", help="measure the kernel ladder, tc.tune, and tcwork's own speed")
    only = bench.add_mutually_exclusive_group()
    only.add_argument("--ladder", action="store_true", help="only the ladder")
    only.add_argument("--weight-only", action="store_true", help="only the kernels for 8-bit and 4-bit weights")
    only.add_argument("--tune", action="store_true", help="only tc.tune and torch.compile, on model steps and scripts")
    only.add_argument("--puzzles", action="store_true", help="only the time to answer each kernel puzzle, on the CPU")
    bench.set_defaults(command=_bench)
    return parser


def _path(typed: str) -> Path:
    """The path with its ~ expanded, which a shell does not do in `--dir=~/x`."""
    return Path(typed).expanduser()


def _field_help() -> str:
    lines = []
    for kind in KINDS.values():
        experiment_type = kind.experiment
        lines.append(f"\n{kind.name} fields, with their defaults:")
        for name, spec in experiment_type.specs().items():
            options = f" [{', '.join(map(str, spec.every_option))}]" if spec.control == "choice" else ""
            lines.append(f"  {f'{name}={experiment_type.defaults()[name]}':25} {spec.help}{options}")
    return "\n".join(lines)


def _later_fields(arguments: argparse.Namespace) -> list[str]:
    """The fields that follow an option, which argparse leaves among the extras."""
    if options := [word for word in arguments.extra if word.startswith("-") and not word[1:2].isdigit()]:
        raise BadInput(f"Unknown option {options[0]}; give fields as name=value.")
    return list(arguments.extra)


def _run(arguments: argparse.Namespace) -> int:
    from tcwork.results.comparison import run
    from tcwork.ui.results import result_report

    result = run(parse_experiment(arguments.kind, [*arguments.fields, *_later_fields(arguments)]), gpu=arguments.gpu)
    if arguments.json:
        print(json.dumps(result.to_dict() | {"measured_fix": result.fix().to_dict() if result.source else None}))
    elif arguments.code:
        _show(result.code.rstrip() or f"// No cuDNN call was made: {result.reason or 'this choice was not recorded.'}")
    else:
        _show(result_report(result, result.fix(), result.recorded_twin))
    return 0


def _audit(arguments: argparse.Namespace) -> int:
    from tcwork.auditing.auditor import audit_file
    from tcwork.tuning import scripts
    from tcwork.tuning.scripts import tuner
    from tcwork.ui.audits import audit_report
    from tcwork.ui.progress import progress_line

    args = scripts.checked_arguments(arguments.file, arguments.script_args, ())
    if scripts.is_a_script(arguments.file):
        with progress_line("Auditing", in_logs=True) as progress:
            report = tuner.audit_script(tuner.job_for(arguments.file, args), progress)
    else:
        report = audit_file(sys.stdin.buffer if str(arguments.file) == "-" else arguments.file)
    _show(json.dumps(report.to_dict()) if arguments.json else audit_report(report))
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    from tcwork.tuning import Settings, scripts
    from tcwork.tuning.scripts import tuner
    from tcwork.ui.progress import progress_line
    from tcwork.ui.script_tunings import report_without_the_diff

    if arguments.script.exists() and not scripts.is_a_script(arguments.script):
        raise BadInput(f"{arguments.script} is not a .py file or a notebook.")
    with progress_line("Tuning", in_logs=True) as progress:
        settings = Settings(compile=arguments.compile, budget_s=arguments.budget_s, progress=progress)
        tuning = tuner.tune_script(tuner.job_for(arguments.script, arguments.script_args), settings)
    _show(json.dumps(tuning.to_dict()) if arguments.json else report_without_the_diff(tuning))
    if tuning.diff and not arguments.json:
        if sys.stdout.isatty():
            _show(tuning.diff.replace("\r", "").rstrip("\n"))
        else:  # byte for byte, so that `patch` takes the saved output
            sys.stdout.buffer.write(tuning.diff.encode(errors="surrogateescape"))
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    from tcwork.auditing.explanation import explain, explain_file
    from tcwork.ui.audits import audit_report

    text = " ".join(arguments.text)
    if not text.strip():
        raise BadInput("There is no text to explain.")
    path = os.path.expanduser(text)  # noqa: PTH111 - Path would raise for a long text
    # A message may end in a file's name too.
    is_a_file_name = _FILE_NAME.fullmatch(text) and not (" " in text and explain(text).recognised)
    if text == "-":
        explanation = explain_file(sys.stdin.buffer)
    elif os.path.exists(path) or is_a_file_name:  # noqa: PTH110
        explanation = explain_file(Path(path))
    else:
        explanation = explain(text)
    _show(json.dumps(explanation.to_dict()) if arguments.json else audit_report(explanation))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from tcwork.course.magic import check_kernel

    options = parse_pairs(" ".join([*arguments.options, *_later_fields(arguments)]))
    path = arguments.file
    if str(path) != "-" and not path.is_file():
        raise BadInput(f"There is no file {path}.")
    source = (sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()).decode(errors="replace")
    report = check_kernel(source, "triton" if path.suffix == ".py" else None, path.parent, **options)
    _show(json.dumps(report.to_dict()) if arguments.json else report)
    return 0 if report.correct else _FAILED


def _show(text: object, file: TextIO | None = None) -> None:
    """Prints without control characters. Recordings and profiles are other people's files."""
    print("\n".join(map(printable, str(text).expandtabs().split("\n"))), file=file, flush=True)


def _lab(arguments: argparse.Namespace) -> int:
    from tcwork.commands.lab import open_lab

    return open_lab(arguments.dir, arguments.extra)


def _doctor(_: argparse.Namespace) -> int:
    from tcwork.commands.doctor import checks

    for check in checks():
        _show(check)
    return 0


def _record(arguments: argparse.Namespace) -> int:
    from tcwork.commands.record import record_workbook
    from tcwork.sources.choice import live_source

    recorder = record_workbook(live_source(), arguments.out, is_quick=arguments.quick)
    for experiment, measurement in recorder.left_out.items():
        _show(f"Left out {experiment}. {measurement.reason}")
    recording = recorder.recording
    _show(f"{recording.path} holds {len(recording):,} results. Set TCWORK_RECORDING to it to replay them.")
    return 0


def _bench(arguments: argparse.Namespace) -> int:
    from tcwork.commands.bench import all_metrics, ladder, puzzle_speed, tuning_tables, weight_only_table

    parts = {"ladder": ladder, "weight_only": weight_only_table, "tune": tuning_tables, "puzzles": puzzle_speed}
    metrics = next((part for option, part in parts.items() if getattr(arguments, option)), all_metrics)
    for metric in metrics():
        _show(metric)
    return 0
