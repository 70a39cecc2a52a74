"""Write merged checkpoints, full and truncated, for sglang.launch_server."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="NAME_OR_DIR", help="made by levsgl train, or any model"
    )
    parser.add_argument("--calibration", metavar="FILE", help="a profile with a low or auto effort")
    parser.add_argument("--out", required=True, metavar="DIR")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))


def run(args: Namespace) -> None:
    from levsgl.training.export import export

    full_directory, low_directory = export(args.checkpoint, args.out, args.dtype, args.calibration)
    print(
        f"Wrote {args.out}. Serve {full_directory or args.checkpoint} and {low_directory} with "
        "sglang.launch_server --return-hidden-states-mode last, and name the two servers with "
        "--sglang and --sglang-low."
    )
