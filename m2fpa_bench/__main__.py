"""Run the command line as `python -m m2fpa_bench`, which is the form that torchrun needs."""

from m2fpa_bench.cli import main

if __name__ == "__main__":
    main(prog_name="m2fpa-bench")
