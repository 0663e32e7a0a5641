"""The four GANs that the M2FPA paper compares with, and options that make them quick to train."""

from m2fpa_bench.baselines.capg_gan.method import CapgGan
from m2fpa_bench.baselines.dr_gan.method import DrGan
from m2fpa_bench.baselines.ff_gan.method import FfGan
from m2fpa_bench.baselines.tp_gan.method import TpGan

RIVAL_CLASSES = {"dr-gan": DrGan, "tp-gan": TpGan, "ff-gan": FfGan, "capg-gan": CapgGan}
_NARROW_SETTINGS = {"width": 8, "critic_width": 4, "batch": 2}


def create_narrow_options(method_name, **settings):
    """Return keyword arguments of `train` for narrow networks, with `settings` added."""
    options = {"settings": _NARROW_SETTINGS | settings}
    if method_name != "dr-gan":
        options["identity"] = ["demo-lightcnn"]
    return options
