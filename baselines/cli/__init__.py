"""The commands that the baselines add to the command line, through the entry point group `m2fpa_bench.commands`.

Each imports its implementation only when it runs, so that `--help` does not load torch.
"""
