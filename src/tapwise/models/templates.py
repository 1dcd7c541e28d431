"""Changes a saved model's chat template, so that other programs prompt the model as it was trained."""

import json
from collections.abc import Callable
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

# GLM-4.1V's template takes a list of parts from the user alone. vLLM's chat route makes every message's content a list,
# and such a template prints the others' as Python lists.
JOIN_PARTS = """\
{%- set joined = namespace(messages=[]) -%}
{%- for m in messages -%}
  {%- set text = m.content if m.content is string else (m.content or []) | map(attribute='text') | join -%}
  {%- set joined.messages = joined.messages + [m if m.role == 'user' else dict(m, content=text)] -%}
{%- endfor -%}
{%- set messages = joined.messages -%}
"""


def _takes_parts(template: str) -> bool:
    chat = [{"role": role, "content": [{"type": "text", "text": "\0"}]} for role in ("system", "user", "assistant")]
    try:
        return render_jinja_template([chat], chat_template=template, bos_token="", eos_token="")[0][0].count("\0") == 3
    except (TemplateError, TypeError):
        return False


def mended(template: str) -> str:
    """It renders text as before, and a list of parts as their text."""
    return JOIN_PARTS + template if not _takes_parts(template) and _takes_parts(JOIN_PARTS + template) else template


def with_thinking(thinking: bool, template: str) -> str:
    """For a request that does not say."""
    return f"{{%- set enable_thinking = enable_thinking | default({str(thinking).lower()}) -%}}\n{template}"


def mend_template(folder: Path, change: Callable[[str], str] = mended) -> None:
    """In each file where a model's folder may keep it."""
    for path in [*folder.glob("chat_template.j*"), *folder.glob("tokenizer_config.json")]:
        text, plain = path.read_text(encoding="utf-8"), path.suffix != ".json"
        table = {"chat_template": text} if plain else json.loads(text)
        if isinstance(old := table.get("chat_template"), str) and (new := change(old)) != old:
            path.write_text(new if plain else json.dumps(table | {"chat_template": new}, indent=2), encoding="utf-8")
