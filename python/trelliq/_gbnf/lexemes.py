"""Chooses the parts of a grammar that llguidance's lexer may match whole.

The lexer is far faster than the parser, but greedy: it never ends a lexeme while any candidate can take the next byte.
So with the lexemes `[a-z]+` and `"s"`, nothing would match "cats". Each part without recursion starts as one lexeme,
and those that could swallow the start of what follows another are split until none can. The search errs only towards
splitting, which costs speed and never changes the language.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, reduce
from operator import or_

from trelliq._gbnf.parser import Node

_MAX_WORK = 2_000_000
_MAX_RACE = 100_000  # The product of two lexemes' lengths.


def recursive_nodes(root: Node) -> set[Node]:
    """Those that lead to a cycle."""
    found: set[Node] = set()
    done: set[Node] = set()

    def visit(node: Node) -> bool:
        if node not in done:
            done.add(node)
            found.add(node)  # While it is being visited, so that a way back to it counts.
            if not sum(visit(child) for child in node.children):
                found.remove(node)
        return node in found

    visit(root)
    return found


def parsed_nodes(root: Node) -> set[Node]:
    """The nodes to leave to the parser. Their children that aren't among them are the lexemes."""
    parsed = recursive_nodes(root)
    search = _Search()
    while parsed and (greedy := search.greedy_lexemes(root, parsed)):
        parsed |= greedy
    return parsed


class _Automaton:
    """Matches at least what a node does: it forgets counts, and which use of a rule it is in."""

    START, END = 0, 1

    def __init__(self, root: Node, is_leaf: Callable[[Node], bool], may_be_empty: Callable[[Node], bool]) -> None:
        self._skips: defaultdict[int, list[int]] = defaultdict(list)
        self.leaves: dict[int, tuple[Node, int]] = {}
        self._ends: dict[Node, tuple[int, int]] = {}
        self._states = 2
        self._is_leaf = is_leaf
        self._may_be_empty = may_be_empty
        self._link(self.START, root, self.END)
        self.moves = cache(self._moves)

    def _state(self) -> int:
        self._states += 1
        return self._states - 1

    def _link(self, before: int, node: Node, after: int) -> None:
        if self._is_leaf(node):
            self._skips[before].append(entry := self._state())
            self.leaves[entry] = node, after
            self._skips[entry] += [after] * self._may_be_empty(node)
            return
        if node not in self._ends:
            self._ends[node] = self._state(), self._state()
            self._link_inside(node, *self._ends[node])
        entry, end = self._ends[node]
        self._skips[before].append(entry)
        self._skips[end].append(after)

    def _link_inside(self, node: Node, entry: int, end: int) -> None:
        for child in node.children:
            self._link(entry, child, after := self._state())
            if node.kind == "sequence":
                entry = after
                continue
            self._skips[after].append(end)
            self._skips[after] += [entry] * (node.kind == "repeat" and node.most != 1)
        if node.kind == "sequence" or (node.kind == "repeat" and node.least == 0):
            self._skips[entry].append(end)

    def _moves(self, state: int) -> tuple[list[tuple[Node, int]], bool]:
        """Each leaf that may come next with the state after it, and whether the match may end here."""
        reached, stack = {state}, [state]
        while stack:
            new = set(self._skips[stack.pop()]) - reached
            reached |= new
            stack += new
        return [self.leaves[each] for each in reached if each in self.leaves], self.END in reached


class _Search:
    """Sets of characters are bits: one for each of ASCII, and one for all the rest, which share leading bytes."""

    def __init__(self) -> None:
        self._work = 0
        self._spelling = cache(lambda node: _Automaton(node, lambda leaf: leaf.kind == "character", lambda _: False))
        self._bits = cache(lambda node: reduce(or_, (_bits(low, high) for low, high in node.ranges)))
        self._next_bits = cache(self._find_next_bits)
        self._race = cache(self._run_race)

    def greedy_lexemes(self, root: Node, parsed: set[Node]) -> set[Node]:
        grammar = _Automaton(
            root, lambda node: node not in parsed, lambda node: self._spelling(node).moves(_Automaton.START)[1]
        )

        @cache
        def following(state: int) -> int:
            return reduce(or_, (self._next_bits(node, _Automaton.START) for node, _ in grammar.moves(state)[0]), 0)

        greedy = set()

        def end_together(ending: Node, after: int, rival: Node) -> bool:
            together, goes_on_with = self._race(ending, rival)
            if goes_on_with & following(after):
                greedy.add(rival)
            return together

        for _ in self._state_pairs(grammar, grammar, end_together):
            pass
        return greedy

    def _find_next_bits(self, lexeme: Node, state: int) -> int:
        return reduce(or_, (self._bits(leaf) for leaf, _ in self._spelling(lexeme).moves(state)[0]), 0)

    def _run_race(self, ending: Node, rival: Node) -> tuple[bool, int]:
        """Where `ending` may end, on the same text: whether `rival` may too, and the characters it may go on with."""
        first, second = self._spelling(ending), self._spelling(rival)
        if len(first.leaves) * len(second.leaves) > _MAX_RACE:  # Long lists of words: assume the worst.
            return True, reduce(or_, (self._bits(leaf) for leaf, _ in second.leaves.values()))
        together, goes_on_with = False, 0
        for own, other in self._state_pairs(first, second, lambda a, _, b: bool(self._bits(a) & self._bits(b))):
            if first.moves(own)[1]:
                together |= second.moves(other)[1]
                goes_on_with |= self._next_bits(rival, other)
        return together, goes_on_with

    def _state_pairs(
        self, first: _Automaton, second: _Automaton, agree: Callable[[Node, int, Node], bool]
    ) -> Iterator[tuple[int, int]]:
        """The states that the two can be in after one or more leaves that agree."""
        seen: set[tuple[int, int]] = set()
        stack = [(_Automaton.START, _Automaton.START)]
        while stack:
            own, other = stack.pop()
            own_moves, other_moves = first.moves(own)[0], second.moves(other)[0]
            self._work += 1 + len(own_moves) * len(other_moves)
            if self._work > _MAX_WORK:
                raise ValueError("its recursive rules are too large")
            for leaf, after in own_moves:
                for other_leaf, other_after in other_moves:
                    if agree(leaf, after, other_leaf) and (pair := (after, other_after)) not in seen:
                        seen.add(pair)
                        stack.append(pair)
                        yield pair


def _bits(low: int, high: int) -> int:
    return (2 << min(high, 128)) - (1 << min(low, 128))
