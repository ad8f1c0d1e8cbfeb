"""How a cache prints, in a terminal and in a notebook."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from kvlab.prompts.tokenizer import SpanTokenizer
from kvlab.prompts.tokens import Tokens

_PROMPTS_SHOWN = 3
_TOKENS_SHOWN = 40


def as_text(prompts: Sequence[Tokens], tokenizer: SpanTokenizer, layers: int, edited: bool) -> str:
    lines = [_title(prompts, layers, edited)]
    for row, prompt in enumerate(prompts[:_PROMPTS_SHOWN]):
        width = max(map(len, prompt.declared))
        lines.append(f"[{row}]")
        lines += [f"  {span:<{width}}  {at:>9}  {'|'.join(texts)}" for span, at, texts in _runs(prompt, tokenizer)]
    return "\n".join(lines)


def as_html(prompts: Sequence[Tokens], tokenizer: SpanTokenizer, layers: int, edited: bool) -> str:
    chip = '<code style="white-space:pre;margin-right:2px;background:#8882">{}</code>'
    rows = [
        f'<tr><td>{row}</td><td>{escape(span)}</td><td>{at}</td><td style="text-align:left">'
        + "".join(chip.format(escape(text)) for text in texts)
        + "</td></tr>"
        for row, prompt in enumerate(prompts[:_PROMPTS_SHOWN])
        for span, at, texts in _runs(prompt, tokenizer)
    ]
    header = "<tr><th>prompt</th><th>span</th><th>positions</th><th>tokens</th></tr>"
    return f"<p>{_title(prompts, layers, edited)}</p><table>{header}{''.join(rows)}</table>"


def _title(prompts: Sequence[Tokens], layers: int, edited: bool) -> str:
    shown = f", the first {_PROMPTS_SHOWN} shown" if len(prompts) > _PROMPTS_SHOWN else ""
    count = f"{len(prompts)} prompt{'s' * (len(prompts) > 1)}"
    return f"{'Edited cache' if edited else 'Cache'} of {count} in {layers} layers{shown}"


def _runs(prompt: Tokens, tokenizer: SpanTokenizer) -> Iterator[tuple[str, str, list[str]]]:
    for span, run in groupby(range(len(prompt)), key=prompt.owners.__getitem__):
        positions = list(run)
        texts = tokenizer.token_pieces([prompt.ids[at] for at in positions[:_TOKENS_SHOWN]])
        texts = [text.replace("\n", "\\n") for text in texts] + ["…"] * (len(positions) > _TOKENS_SHOWN)
        yield span, f"{positions[0]}-{positions[-1]}" if len(positions) > 1 else str(positions[0]), texts
