"""hdgan train [--data PATH] [--out RUN] [--resume] [--from MODEL [--grow]] [OVERRIDE...] [HYDRA OPTION...]"""

import argparse
import re

from hdgan.cli.output import print_on_main_process
from hdgan.runtime.compose import list_presets
from hdgan.training.api import train

# An option, an override of Hydra's own config, or an interpolation of it.
HYDRA_ARGUMENT = re.compile(r"^-|^[+~]*hydra[./]|\$\{hydra:")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    presets = "".join(f"  {group}={'|'.join(names)}\n" for group, names in list_presets().items())
    parser.usage, parser.formatter_class = __doc__, argparse.RawDescriptionHelpFormatter
    parser.epilog = (
        f"presets (the defaults are model=small, recipe=fast and text=minilm):\n{presets}\n"
        "Overrides look like model=large or train.max_minutes=30; `--cfg job` lists every key.\n"
        "Hydra's other options (--multirun, --config-dir, --info) work too: see --hydra-help."
    )
    parser.add_argument("--data", metavar="PATH", help="the dataset's directory")
    parser.add_argument("--out", metavar="RUN", help="the run directory (default: runs/DATE_TIME)")
    parser.add_argument("--resume", action="store_true", help="continue the run in --out, if there is one")
    parser.add_argument("--from", dest="from_model", metavar="MODEL", help="start from this model's weights")
    parser.add_argument("--grow", action="store_true", help="freeze that model, and train a stage of twice its size")
    parser.set_defaults(forwarded=[])


def run_command(args: argparse.Namespace) -> None:
    if any(map(HYDRA_ARGUMENT.search, args.forwarded)):
        from hdgan.cli.train_application import run_train_application

        run_train_application(args)
        return
    options = {"resume": args.resume, "from_model": args.from_model, "grow": args.grow}
    print_on_main_process(train(args.data, args.out, overrides=args.forwarded, **options))
