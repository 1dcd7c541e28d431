"""`tapwise serve`."""

import ipaddress
import logging
import signal
from typing import Annotated

import typer
from typer import Argument, Option

from tapwise.core import ConfigError
from tapwise.core.web import listen
from tapwise.server.access import KEY_VARIABLE, TOKEN_VARIABLE, Access

app = typer.Typer()
log = logging.getLogger(__name__)

_Limit = Annotated[int | None, Option(min=1, help="By default, what the model's folder records.")]


@app.command()
def serve(
    model: Annotated[str, Argument(help="A model folder, a run folder, a hub id or `pocket`.")],
    host: Annotated[str, Option(help=f"For any but a loopback address, put a key in {KEY_VARIABLE}.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    model_name: Annotated[str | None, Option(help="What clients call it. By default, MODEL as given.")] = None,
    max_prompt_tokens: _Limit = None,
    max_reply_tokens: _Limit = None,
    quantize: Annotated[str | None, Option(help="`4bit` holds the decoder in NF4.")] = None,
    allow_reload: Annotated[
        bool, Option("--allow-reload", help=f"Open the control routes to whoever sends {TOKEN_VARIABLE}.")
    ] = False,
) -> None:
    """Serve a model to OpenAI, vLLM and SGLang clients, until Ctrl-C."""
    from tapwise.models.settings import ModelSettings

    if quantize and allow_reload:
        raise ConfigError("quantised weights cannot be reloaded: leave out --quantize or --allow-reload")
    access = Access.from_environment(host, allow_reload)
    limits = {"max_prompt_tokens": max_prompt_tokens, "max_reply_tokens": max_reply_tokens, "quantize": quantize}
    chosen = {"path": model, "device": device, "lora_rank": 0} | {key: value for key, value in limits.items() if value}
    ModelSettings.parse(chosen, "serve")
    with listen(host, port) as listener:
        from tapwise.models.folders import find
        from tapwise.models.vlm import Vlm
        from tapwise.server.app import Server
        from tapwise.server.model import ServedModel

        address, port = listener.getsockname()[:2]
        if not (access.key or ipaddress.ip_address(address).is_loopback):
            log.warning("anyone who can reach %s can use the model; put a key in %s", host, KEY_VARIABLE)
        vlm = Vlm(ModelSettings.recorded(find(model), "model").model_copy(update=chosen), trains=False)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        server = Server(ServedModel(vlm, model_name or model), access, lambda: print(url, flush=True))
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has shut down
            signal.signal(number, server.handle_exit)
        server.run([listener])
