"""`hpckit render`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from hpckit.cli.common import json_option, print_json
from hpckit.model.errors import InputError


def _numbers(text: str, separator: str) -> list[int | float]:
    return [int(part) if part.isdecimal() else float(part) for part in text.split(separator)]


def _listed(_: click.Context, option: click.Parameter, text: str | None) -> Any:
    """A word stays a word; the renderer says what is wrong with it."""
    if text is None or text.isalpha():
        return text
    try:
        if option.name == "opacity":
            return [_numbers(pair, ":") for pair in text.split(",")]
        numbers = _numbers(text, "x" if option.name == "size" else ",")
    except ValueError:
        raise InputError(f"'{text}' cannot be read", f"Write {option.metavar}.", f"--{option.name}") from None
    return numbers[0] if len(numbers) == 1 else numbers


@click.command()
@click.argument("store")
@click.option("-o", "--out", metavar="FILE", help="The movie; by default the store's name with .mp4, here.")
@click.option("--frames", metavar="FOLDER", help="For the PNG frames; by default the movie's name with .frames.")
@click.option("--variable", metavar="NAME", help="The array, if the store holds several.")
@click.option("--view", metavar="auto|map|volume", help="By default a map if two axes are left besides time.")
@click.option("--over", metavar="AXIS", help="The axis that the movie runs along; by default time.")
@click.option("--at", multiple=True, metavar="AXIS=VALUE", help="Hold an axis at a coordinate, as in level=500.")
@click.option("--index", multiple=True, metavar="AXIS=N", help="Hold an axis at an index, from 0.")
@click.option("--units", multiple=True, metavar="NAME=UNIT", help="State a unit, as in depth=km.")
@click.option("--backdrop", metavar="NAME", help="A 3-D array that shades the walls; by default velocity, if there.")
@click.option(
    "--size", metavar="N|WIDTHxHEIGHT", callback=_listed, help="Pixels; 512 for a volume, and 960 wide for a map."
)
@click.option("--fps", type=int, help="Frames a second; 12 by default.")
@click.option("--count", type=int, help="Frames; by default one a snapshot, or 48 around a still volume.")
@click.option("--colors", metavar="NAME|A,B,...", help="signed, a Matplotlib colour map, or colours to blend.")
@click.option(
    "--opacity",
    metavar="NAME|VALUE:OPACITY,...",
    callback=_listed,
    help="ramp, signed, shells, solid, none or a curve.",
)
@click.option("--density", type=float, help="Multiplies the opacity.")
@click.option("--range", metavar="fixed|follow|LOW,HIGH", callback=_listed, help="The values that the colours span.")
@click.option("--shading/--no-shading", default=True, help="Light the surfaces in the volume.")
@click.option("--labels/--no-labels", default=True, help="Draw the time and the colour bar.")
@click.option("--axes", is_flag=True, help="Give a volume labelled axes, as a map has.")
@click.option("--azimuth", type=float, help="Degrees around the vertical; 62 by default.")
@click.option("--elevation", type=float, help="Degrees above the horizon; 24 by default.")
@click.option("--orbit", type=float, help="Degrees to turn during the movie; by default 360 around a still volume.")
@click.option("--zoom", type=float, help="1 fits the volume into the picture.")
@click.option(
    "--aspect", metavar="Z,Y,X|HEIGHT,WIDTH", callback=_listed, help="The proportions; by default the true ones."
)
@click.option("--slice", "slices", multiple=True, metavar="AXIS=FRACTION", help="A solid plane, such as z=0.5.")
@click.option("--cut", metavar="AXIS", help="Take away the near half along z, y or x.")
@click.option("--memory", metavar="SIZE", help="For the data; more is read in parts. By default half of all.")
@click.option("--device", metavar="auto|cuda|cpu", help="Where the rays are marched.")
@json_option
def render(store: str, out: str | None, as_json: bool, **options: Any) -> None:
    """Render a Zarr array as a map or a volume, to PNG frames and an MP4. Run again, it draws only missing frames.

    Example: hpckit render era5.zarr --variable t --at level=500
    """
    from hpckit.apps.render import render_movie

    given = {name: value for name, value in options.items() if value is not None}
    if "," in given.get("colors", ""):
        given["colors"] = given["colors"].split(",")
    with redirect_stdout(sys.stderr):
        result = render_movie(store, out or f"{Path(store).absolute().stem}.mp4", **given)
    if as_json:
        print_json(result)
    else:
        click.echo(result["movie"])
