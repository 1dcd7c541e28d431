"""The `view` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tapwise.cli.options import CoordinateSetting, SwipeSetting
from tapwise.core import ConfigError

app = typer.Typer()


@app.command()
def view(
    path: Annotated[Path, Argument(metavar="DIR", help="A run, an evaluation or an episode file.")],
    compare: Annotated[Path | None, Option(help="Another one, as the baseline.")] = None,
    export: Annotated[Path | None, Option(help="Write one self-contained HTML report, and exit.")] = None,
    gif: Annotated[Path | None, Option(help="Write an episode as a GIF, and exit.")] = None,
    episode: Annotated[str | None, Option(help="For --gif: its id on the page, or its number. Default: 1.")] = None,
    image_root: Annotated[Path | None, Option(help="Where screenshots are that lie outside DIR.")] = None,
    dialect: Annotated[str | None, Option(help="Show prompts in this dialect. By default, the run's.")] = None,
    swipes: SwipeSetting = "auto",
    coordinates: CoordinateSetting = "auto",
    host: str = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    browser: Annotated[bool, Option("--open", help="Open the page in a browser.")] = False,
) -> None:
    """Browse curves, episodes and failures in a local web page, while training goes on too."""
    from tapwise import viewer

    if episode and not gif:
        raise ConfigError("--episode chooses what --gif FILE draws; give both")
    site = viewer.Site(path, compare, image_root, dialect, swipes, coordinates)
    if export:
        viewer.write_report(site, export)
        print(export)
    if gif:
        viewer.write_gif(site, gif, episode or "1")
        print(gif)
    if not (export or gif):
        from tapwise.core.web import serve
        from tapwise.viewer.app import make_app

        def ready(url: str) -> None:
            print(url, flush=True)
            if browser:
                typer.launch(url)

        serve(make_app(site), host, port, ready)
