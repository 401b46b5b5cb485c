"""List or clear the cache."""

import argparse

from hdgan.runtime.cache import CACHE_KINDS, get_cache_root, get_entry_size, list_entries, remove_entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    parser.add_argument("kind", nargs="?", choices=CACHE_KINDS, help="only this kind (default: all)")


def run_command(args: argparse.Namespace) -> None:
    print(get_cache_root())
    process_entry = remove_entry if args.action == "clear" else get_entry_size
    total_bytes = 0
    for kind in [args.kind] if args.kind else CACHE_KINDS:
        if sizes := [size for directory in list_entries(kind) if (size := process_entry(directory)) is not None]:
            print(f"{kind:12}{len(sizes):6,} {'entry' if len(sizes) == 1 else 'entries':8}{sum(sizes) / 1e6:12,.1f} MB")
            total_bytes += sum(sizes)
    print(f"{'freed' if args.action == 'clear' else 'total':27}{total_bytes / 1e6:12,.1f} MB")
