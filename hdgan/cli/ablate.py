"""hdgan ablate STUDY [--data PATH] --out DIR [OVERRIDE...]"""

import argparse
from pathlib import Path

from hdgan.cli.options import add_metrics_option
from hdgan.evaluation.report import format_table
from hdgan.runtime.compose import quote_override_value
from hdgan.runtime.errors import UserError
from hdgan.runtime.files import lock_directory
from hdgan.studies.study import Study, is_hydra_override, list_builtin_studies, read_study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", metavar="STUDY", help=f"a YAML file, or one of {', '.join(list_builtin_studies())}")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", help="for every variant; or hydra/launcher=NAME")
    parser.add_argument("--data", metavar="PATH", help="the dataset's directory")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="pass the same one to continue a study")
    parser.add_argument("--seeds", metavar="N", type=int, help="runs per variant (default: the study's, or 3)")
    add_metrics_option(parser, "the study's")
    parser.add_argument("--samples", metavar="N", type=int, help="images to score (default: one per test image)")
    parser.add_argument("--dry-run", action="store_true", help="list each job and its status, and write nothing")


def run_command(args: argparse.Namespace) -> None:
    study, output_directory = _read_study_with_options(args), args.out.expanduser().resolve()
    launcher_overrides = [override for override in args.overrides if is_hydra_override(override)]
    overrides = [override for override in args.overrides if override not in launcher_overrides]
    if args.data is not None:
        overrides.append(f"data.path={quote_override_value(args.data)}")

    from hdgan.studies.jobs import create_jobs
    from hdgan.studies.launch import run_jobs, translate_interruptions
    from hdgan.studies.report import write_reports
    from hdgan.studies.summary import StudySummary

    jobs = create_jobs(study, overrides, output_directory)
    if args.dry_run:
        rows = [(job.get_status(), str(job.run.path), " ".join(study.variants[job.variant])) for job in jobs]
        print(format_table(rows))
        return
    lock_error_message = f"Another study is running in {output_directory}. Stop it, or use another --out."
    with translate_interruptions(), lock_directory(output_directory, lock_error_message):
        run_jobs(jobs, launcher_overrides, output_directory)
        summary = StudySummary(jobs)
        write_reports(study, summary, output_directory)
    tables = [summary.get_score_rows(), *([summary.get_difference_rows()] if summary.differences else [])]
    notes = "\n".join(summary.list_notes())
    print(summary.format_conclusion(), *map(format_table, tables), notes, output_directory / "report.html", sep="\n\n")
    if failures := summary.list_failures():
        raise UserError(f"{len(failures)} of {len(jobs)} runs failed; repeat the command to retry them. {failures[0]}")


def _read_study_with_options(args: argparse.Namespace) -> Study:
    values = read_study(args.study).model_dump()
    values["evaluation"] |= {key: value for key in ("metrics", "samples") if (value := getattr(args, key)) is not None}
    return Study.parse(values if args.seeds is None else values | {"seeds": args.seeds}, "Bad option")
