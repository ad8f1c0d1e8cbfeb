"""Tokenize a prompt's joined text once, and give every token to one span."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvlab.errors import KvlabError
from kvlab.prompts.answer_matching import is_inside_word
from kvlab.prompts.chat import Chat, Rendered, open_answer, render
from kvlab.prompts.chat_template import get_answer_opening
from kvlab.prompts.spans import SINK, TEMPLATE, Piece, Text, flatten
from kvlab.prompts.tokens import Tokens

type Prompt = Text | Chat

_CONTEXT_TOKENS = 8  # how far back a continuation can change the tokenization
_ALIAS_MARK = "\ufdd2"  # a Unicode non-character, so no text holds it
_NOT_TEXT = re.compile(f"[{_ALIAS_MARK}\\ud800-\\udfff]")


class SpanTokenizer:
    """A private copy of a model's tokenizer, in which a special token's name is ordinary text.

    A template reaches the special tokens through aliases that no user's text can spell.
    """

    def __init__(self, tokenizer: Any, context: int, start_id: int | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise KvlabError(f"{type(tokenizer).__name__} gives no offsets. Use a model that has a tokenizer.json.")
        self.stock = tokenizer
        self.context = context
        starts = (tokenizer.bos_token_id, start_id, tokenizer.eos_token_id)
        self.sink_id: int = next(token for token in starts if token is not None)

        backend = self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None
        backend.encode_special_tokens = True
        specials = {index: token for index, token in backend.get_added_tokens_decoder().items() if token.special}
        self._aliases = {index: f"{_ALIAS_MARK}{index}{_ALIAS_MARK}" for index in specials}
        self._special_names = {token.content: index for index, token in specials.items()}
        backend.add_tokens(
            [
                AddedToken(self._aliases[index], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for index, token in specials.items()
            ]
        )
        self._real_ids = {backend.token_to_id(alias): index for index, alias in self._aliases.items()}
        self._tokenize = lru_cache(maxsize=2**14)(self._tokenize_after)
        self._token_text = cache(lambda token: self.decode([token]))
        self._template_source = lru_cache(maxsize=256)(self._with_aliases)

    def encode(self, prompt: Prompt, label: str = "") -> Tokens:
        """A new prompt. A bare string is one span, `text`."""
        tokens = self.append(Tokens((), (), (SINK,), label), prompt, "text")[0]
        if not tokens.ids:
            tokens.fail("The prompt is empty. Give at least one span some text.")
        has_start = tokens.ids[0] in self._aliases
        ids = tokens.ids if has_start else (self.sink_id, *tokens.ids)
        return self.check_length(replace(tokens, ids=ids, owners=(SINK, *tokens.owners[has_start:])))

    def append(self, tokens: Tokens, text: Prompt, name: str) -> tuple[Tokens, int]:
        """Continue a prompt, and say how many of its tokens stay: a last space may join the next word."""
        try:
            pieces, roles, closing = self._spell(tokens, text, name)
            sources = tuple(
                Piece(span, self._template_source(text) if span.startswith(f"{TEMPLATE}.") else _plain(text))
                for span, text in pieces
            )
            self._check_character_count(sum(len(piece.text) for piece in pieces))
            may_merge = bool(tokens.closing) and isinstance(text, Chat)  # the template's text continues
            dropped, ids, owners = self._tokenize(tokens.ids[-_CONTEXT_TOKENS:], sources, may_merge)
        except KvlabError as error:
            tokens.fail(str(error))
        kept = len(tokens) - dropped
        declared = tuple(dict.fromkeys(tokens.declared + tuple(piece.span for piece in pieces)))
        grown = Tokens(tokens.ids[:kept] + ids, tokens.owners[:kept] + owners, declared, tokens.label, roles, closing)
        return self.check_length(replace(grown, lost=tokens.owners[kept:])), kept

    def append_question(self, tokens: Tokens, text: Prompt, name: str) -> tuple[Tokens, int, str]:
        """Append `text` and, after a generation prompt, whatever the chat template puts before an answer.

        Returns:
            The results of `append`, and the template's spaces that become part of the answer's first token.
        """
        tokens, kept = self.append(tokens, text, name)
        opening = get_answer_opening(self.stock) if tokens.closing else None
        if opening is None or tokens.closing != opening.generation_prompt:
            return tokens, kept, ""
        lead = opening.direct_answer.removeprefix(opening.generation_prompt)
        if not lead.strip(" "):
            return tokens, kept, lead
        tokens, kept_again = self.append(tokens, open_answer(""), name)
        return tokens, min(kept, kept_again), ""

    def continue_ids(self, tokens: Tokens, text: str) -> tuple[int, tuple[int, ...]]:
        """How many last tokens give way to `text`, and the ids that follow the rest."""
        try:
            self._check_character_count(len(text))
            return self._tokenize(tokens.ids[-_CONTEXT_TOKENS:], (Piece("answer", _plain(text)),), False)[:2]
        except KvlabError as error:
            tokens.fail(str(error))

    def check_length(self, tokens: Tokens, more: int = 0) -> Tokens:
        if len(tokens) + more > self.context:
            tokens.fail(
                f"The prompt needs {len(tokens) + more} tokens, but the model's context holds {self.context}. "
                "Shorten it, or use a model with a longer context."
            )
        return tokens

    def decode(self, ids: Sequence[int]) -> str:
        """Decoded after the sink, since some tokenizers would strip a leading space."""
        whole = self._backend.decode([self.sink_id, *ids], skip_special_tokens=False)
        return whole.removeprefix(self._backend.decode([self.sink_id], skip_special_tokens=False))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return [self._token_text(token) for token in ids]

    def token_pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token of a sequence adds. A character made of several tokens shows at the last."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            text = self.decode(ids[start:end])
            is_partial = text.endswith("\ufffd") and end - start < _CONTEXT_TOKENS and end < len(ids)
            pieces.append("" if is_partial else text)
            start = start if is_partial else end
        return pieces

    @cached_property
    def word_continuations(self) -> frozenset[int]:
        """The tokens that would carry on a word or number. Scripts written without spaces have none."""
        return frozenset(token for token in range(len(self.stock)) if is_inside_word(f"a{self.decode([token])}", 1))

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    def _check_character_count(self, count: int) -> None:
        """Refuse text that can't fit the context, without tokenizing it."""
        if count > self.context and count > self.context * self._max_token_length:
            raise KvlabError(
                f"The text has {count:,} characters, but the model's context holds {self.context} tokens. "
                "Shorten it, or use a model with a longer context."
            )

    def _restore_special_names(self, text: str) -> str:
        for name, index in self._special_names.items():
            text = text.replace(self._aliases[index], name)
        return text

    def _spell(self, tokens: Tokens, text: Prompt, name: str) -> Rendered:
        if isinstance(text, Chat):
            if tokens.ids and not tokens.roles:
                raise KvlabError("A chat can only continue a cache that was written from kvlab.chat(...).")
            return render(self.stock, text, tokens.roles, tokens.closing)
        pieces = list(flatten({name: text} if isinstance(text, str) else text))
        for top in {piece.span.split(".")[0] for piece in pieces} & {path.split(".")[0] for path in tokens.declared}:
            raise KvlabError(f"The prompt already has a span {top!r}. Give the new text another name.")
        if tokens.closing and any(piece.text for piece in pieces):
            return Rendered(pieces, (*tokens.roles, "assistant"), "")
        return Rendered(pieces, tokens.roles, tokens.closing)

    def _with_aliases(self, template: str) -> str:
        for name in sorted(self._special_names, key=len, reverse=True):
            template = template.replace(name, self._aliases[self._special_names[name]])
        return template

    def _source(self, ids: tuple[int, ...]) -> str:
        """Text that tokenizes as the end of `ids` does."""
        for index in reversed(range(len(ids))):
            if ids[index] in self._aliases:
                return self._aliases[ids[index]] + self.decode(ids[index + 1 :])
        return self.decode(ids)

    def _tokenize_after(
        self, before: tuple[int, ...], pieces: tuple[Piece, ...], may_merge: bool
    ) -> tuple[int, tuple[int, ...], tuple[str, ...]]:
        tail = self._source(before)
        text = tail + "".join(piece.text for piece in pieces)
        encoding = self._backend.encode(text, add_special_tokens=False)
        offsets = encoding.offsets

        kept, cut = len(before), len(tail)
        while straddling := [(start, stop) for start, stop in offsets if start < cut < stop]:
            kept -= 1
            cut = len(self._source(before[:kept]))
            if tail[cut:].strip() and not may_merge:
                joined, ending = text[slice(*straddling[0])], self._restore_special_names(tail)[-20:]
                raise KvlabError(
                    f"The token {joined!r} would join the end of {ending!r} to the text after it. "
                    "Move the boundary to the start of that token."
                )

        ends = list(accumulate((len(piece.text) for piece in pieces), initial=len(tail)))[1:]
        ids, owners = [], []
        for token, (start, stop) in zip(encoding.ids, offsets, strict=True):
            if tail and stop <= cut:
                continue
            letters = [at for at in range(start, stop) if not text[at].isspace()] or [max(start, len(tail))]
            first, last = (pieces[min(bisect_right(ends, letters[at]), len(pieces) - 1)].span for at in (0, -1))
            if first != last:
                raise KvlabError(
                    f"The token {text[start:stop]!r} lies in two spans, {first!r} and {last!r}. "
                    "Move the boundary, or put a space or a line end between them."
                )
            ids.append(self._real_ids.get(token, token))
            owners.append(first)
        return len(before) - kept, tuple(ids), tuple(owners)


def _plain(text: str) -> str:
    if found := _NOT_TEXT.search(text):
        raise KvlabError(
            f"The text holds U+{ord(found[0]):04X}, which is no character: perhaps half an emoji. Remove it."
        )
    return text
