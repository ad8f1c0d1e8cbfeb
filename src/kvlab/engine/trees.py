"""Everything read from one prompt forms a tree of tokens, whose branches are blind to one another."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvlab.engine.layout import Layout
from kvlab.prompts.answer_matching import find_ambiguous_answers
from kvlab.prompts.tokenizer import Prompt, SpanTokenizer
from kvlab.prompts.tokens import Tokens

READ = "read"  # the span of a text that was given no name
WORD_END = -1  # stands for all the tokens that don't carry on a word
ROOT = -1  # the parent index of a tree's first tokens
_LOOKAHEAD_CANDIDATES = 2  # the answer and the donor's. The token after any other is computed only on demand.


@dataclass(frozen=True)
class Query:
    """A text to read, and the answers to score after it.

    Attributes:
        whole_word: An answer's log-probability includes a word end, and excludes any longer candidate that begins
            with it. Implies `matches_reply`.
        matches_reply: `Scores.greedy` compares the text of the greedy reply by `match_reply`, and not its tokens.
        exact: That comparison respects letter case and punctuation.
    """

    text: Prompt
    candidates: Sequence[str] = ()
    whole_word: bool = False
    matches_reply: bool = False
    exact: bool = False


class ReplyTarget(NamedTuple):
    """A candidate to compare with the greedy reply."""

    candidate_index: int
    text: str
    exact: bool


@dataclass
class Tree:
    prompt: Tokens  # holds the text too, if there is one query
    cached: int  # how many of the cache's tokens are still part of the prompt
    start: int  # the position of the first token read
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token
    text_ends: list[int] = field(default_factory=list)  # the last node of each query's text
    targets: list[tuple[int, int, int, int]] = field(default_factory=list)  # query, candidate, node, next token
    overlaps: list[tuple[int, int, int]] = field(default_factory=list)  # query, an answer, a longer one with its start
    # By query and the node that predicts the reply's first token.
    reply_targets: dict[tuple[int, int], list[ReplyTarget]] = field(default_factory=dict)
    lookahead_nodes: list[int] = field(default_factory=list)  # they predict the token after an answer

    def add_path(self, parent: int, ids: Iterable[int]) -> list[int]:
        """Return the nodes of `ids` below `parent`, and add those that are missing."""
        nodes = []
        for token in ids:
            node = self.children.setdefault((parent, token), len(self.ids))
            if node == len(self.ids):
                self.ids.append(token)
                self.positions.append(self.start if parent == ROOT else self.positions[parent] + 1)
                self.parents.append(parent)
            nodes.append(parent := node)
        return nodes

    def extract_subtree(self, nodes: Iterable[int]) -> tuple["Tree", dict[int, int]]:
        """Return the tree of `nodes` and their ancestors, and each one's index in it. It always holds node 0."""
        selected = {ROOT, 0}
        for node in nodes:
            while node not in selected:
                selected.add(node)
                node = self.parents[node]
        subtree, new_indices = Tree(self.prompt, self.cached, self.start), {ROOT: ROOT}
        for node in sorted(selected)[1:]:
            (new_indices[node],) = subtree.add_path(new_indices[self.parents[node]], [self.ids[node]])
        return subtree, new_indices

    @cached_property
    def preorder_intervals(self) -> np.ndarray:
        """[2, nodes]: each node's depth-first index, and the index after its last descendant."""
        sizes = [1] * (len(self.ids) + 1)  # the last item is the root
        for node in reversed(range(len(self.ids))):
            sizes[self.parents[node]] += sizes[node]
        preorder, next_index = [], [0] * len(sizes)
        for node, parent in enumerate(self.parents):
            preorder.append(next_index[parent])
            next_index[node] = next_index[parent] + 1
            next_index[parent] += sizes[node]
        return np.array([preorder, np.add(preorder, sizes[:-1])])


class _Answer(NamedTuple):
    start: int  # the position of its first token, which may replace the last white space of the text
    ids: tuple[int, ...]


def grow_tree(tokenizer: SpanTokenizer, prompt: Tokens, queries: Sequence[Query], whole: bool = False) -> Tree:
    """With `whole`, the prompt's own tokens are the tree's trunk, and nothing comes from a cache."""
    texts, answers_by_query, cached = [], [], len(prompt)
    for query in queries:
        if query.candidates:
            text, kept, spaces = tokenizer.append_question(prompt, query.text, READ)
        else:
            text, kept, spaces = *tokenizer.append(prompt, query.text, READ), ""
        answers = [_encode_answer(tokenizer, text, spaces, candidate) for candidate in query.candidates]
        cached = min([cached, kept, *(answer.start for answer in answers)])
        texts.append(text)
        answers_by_query.append(answers)
    # With no text, the prompt's last token is read again to predict the next.
    first_targets = [*map(len, texts), *(answer.start for answers in answers_by_query for answer in answers)]
    start = 0 if whole else min(cached, min(first_targets) - 1)

    prefix = replace(prompt, ids=prompt.ids[:cached], owners=prompt.owners[:cached], lost=prompt.owners[cached:])
    tree = Tree(texts[0] if len(queries) == 1 else prefix, cached, start)
    for query, text, answers in zip(queries, texts, answers_by_query, strict=True):
        _add_query(tree, tokenizer, query, text, answers)
    return tree


def _add_query(tree: Tree, tokenizer: SpanTokenizer, query: Query, text: Tokens, answers: Sequence[_Answer]) -> None:
    query_index, text_nodes = len(tree.text_ends), tree.add_path(ROOT, text.ids[tree.start :])
    tree.text_ends.append(text_nodes[-1])
    matches_reply = query.matches_reply or query.whole_word
    ambiguous_answers = find_ambiguous_answers(query.candidates) if matches_reply else set()
    for index, (candidate, answer) in enumerate(zip(query.candidates, answers, strict=True)):
        parent, tokens = text_nodes[answer.start - 1 - tree.start], [*answer.ids]
        if query.whole_word:
            tokens.append(WORD_END)
        nodes = [parent, *tree.add_path(parent, tokens[:-1])]
        tree.targets += [(query_index, index, node, token) for node, token in zip(nodes, tokens, strict=True)]
        if matches_reply:
            answer_text = "".join(tokenizer.token_texts(text.ids[answer.start :])) + candidate
            target = ReplyTarget(index, answer_text, query.exact or candidate.strip() in ambiguous_answers)
            tree.reply_targets.setdefault((query_index, parent), []).append(target)
            if index < _LOOKAHEAD_CANDIDATES and candidate[-1].isalnum():
                tree.lookahead_nodes.append(tree.add_path(parent, answer.ids)[-1])
    if query.whole_word:
        tree.overlaps += [(query_index, *pair) for pair in _find_overlaps(tokenizer, answers)]


def _find_overlaps(tokenizer: SpanTokenizer, answers: Sequence[_Answer]) -> Iterator[tuple[int, int]]:
    """Yield index pairs such as "New York" and "New York City", the longest of the shorter ones first."""
    longer_by_prefix: dict[_Answer, list[int]] = {}
    for index, (start, ids) in enumerate(answers):
        for length in range(1, len(ids)):
            if ids[length] not in tokenizer.word_continuations:
                longer_by_prefix.setdefault(_Answer(start, ids[:length]), []).append(index)
    for short in sorted(range(len(answers)), key=lambda index: -len(answers[index].ids)):
        yield from ((short, long) for long in longer_by_prefix.get(answers[short], ()))


def _encode_answer(tokenizer: SpanTokenizer, text: Tokens, spaces: str, candidate: str) -> _Answer:
    """`spaces` are those that the chat template puts before a reply."""
    if not isinstance(candidate, str) or not candidate:
        text.fail(f"A candidate answer must be some text, not {candidate!r}.")
    dropped, ids = tokenizer.continue_ids(text, spaces + candidate.removeprefix(spaces))
    tokenizer.check_length(text, len(ids) - dropped)
    return _Answer(len(text) - dropped, ids)


class Forest:
    """The trees of a batch, as arrays. Each prompt's row is padded to at least `width` nodes."""

    def __init__(self, trees: Sequence[Tree], width: int = 0) -> None:
        self.offsets = offsets = list(accumulate((len(tree.ids) for tree in trees), initial=0))
        self.layout = Layout.of(
            [token for tree in trees for token in tree.ids],
            [position for tree in trees for position in tree.positions],
            [range(offset, offset + len(tree.ids)) for offset, tree in zip(offsets, trees, strict=False)],
            width,
        )
        self.starts = np.array([tree.start for tree in trees])

        # A padding node is a tree of its own.
        self.preorder = np.tile(np.arange(self.layout.slots.shape[1]), (len(trees), 1))
        self.subtree_ends = self.preorder + 1
        text_ends: list[int] = []
        lookahead_nodes: list[int] = []
        self.overlaps: list[tuple[int, int, int]] = []
        targets: list[tuple[int, int, int, int]] = []
        for row, (tree, offset) in enumerate(zip(trees, offsets, strict=False)):
            self.preorder[row, : len(tree.ids)], self.subtree_ends[row, : len(tree.ids)] = tree.preorder_intervals
            targets += [(len(text_ends) + query, at, offset + node, token) for query, at, node, token in tree.targets]
            self.overlaps += [(len(text_ends) + query, short, long) for query, short, long in tree.overlaps]
            text_ends += [offset + node for node in tree.text_ends]
            lookahead_nodes += [offset + node for node in tree.lookahead_nodes]
        self.text_ends = np.array(text_ends, dtype=np.int64)
        self.lookahead_nodes = np.array(lookahead_nodes, dtype=np.int64)
        self.targets = np.array(targets, dtype=np.int64).reshape(-1, 4)
