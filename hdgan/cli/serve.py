"""hdgan serve MODEL [--port N]"""

import argparse
from ipaddress import ip_address
from pathlib import Path

from hdgan.cli.options import add_hardware_options, add_model_argument
from hdgan.runtime.errors import UserError
from hdgan.runtime.extras import require_extra
from hdgan.runtime.progress import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--port", type=int, default=7860, help="0 selects a free port (default: 7860)")
    parser.add_argument(
        "--host", type=ip_address, default="127.0.0.1", help="the IP address to listen on (default: 127.0.0.1)"
    )
    add_hardware_options(parser)


def run_command(args: argparse.Namespace) -> None:
    require_extra("serve", "The playground")
    if not 0 <= args.port < 2**16:
        raise UserError(f"--port={args.port} must be from 0 to 65535.")

    import hdgan
    from hdgan.inference.playground import create_server

    model = hdgan.load(args.model, args.device, args.precision)
    # At most two path segments, as in a Hub name, so that the page does not disclose an absolute path.
    model_name = Path(*Path(args.model).parts[-2:] or [Path.cwd().name]).as_posix()
    server = create_server(model, model_name, args.host, args.port)
    if not args.host.is_loopback:
        logger.warning("The server has no authentication: any client that can connect to it can use the model.")
    host = f"[{args.host}]" if args.host.version == 6 else args.host
    print(f"http://{host}:{server.effective_port}", flush=True)
    server.run()
