"""The `export` command, which writes aligned crops as image files, or a checkpoint as an ONNX model.

Crops are the aligned face images that `prepare` stored. `--crop frame` exports them whole, and the other values name
the regions that recognizers receive. A degradation is an image corruption, such as blur.
"""

from typing import Any

import click

from m2fpa_bench.cli import options, output


@click.command("export")
@options.prepared_argument
@options.create_out_option(None, "A directory for the crops, or with --model an .onnx file.")
@options.create_model_option("Write this checkpoint as ONNX, and no crops.")
@click.option("--crop", default="frame", help="frame (for frontalizers), five-point, five-point-centre or eye-mouth.")
@click.option("--split", default="test", help="test, train or all.")
@options.sample
@options.degrade
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="The seed of random degradations.")
@options.protocol
@options.allow_code
def command(model: str | None, allow_code: bool, **arguments: Any) -> None:
    """Write crops for other frameworks, or a model as ONNX."""
    from m2fpa_bench.evaluate.export import export_crops, export_onnx

    output_path = export_onnx(model, arguments["out"], allow_code) if model else export_crops(**arguments)
    output.print_text(f"Wrote {output_path}")
