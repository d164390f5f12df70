"""Between the lexer and the grammar: where statements end, and which names are keywords."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from optdsl.errors import ParseError, Span
from optdsl.language.tree import MAX_NESTING, Token

DECLARATIONS = ("data", "param", "var", "let")
SENSES = ("minimize", "maximize")

_CLOSERS = {"LPAR": "RPAR", "LSQB": "RSQB"}
_OPERATORS = {"SIGN", "TIMES", "POWER", "RELATION", "EQUAL", "FOR", "_IN", "_IF"}
_NEEDS_MORE = {*_OPERATORS, "COMMA", "SENSE", "LABEL"}
_STATEMENTS = {"DECLARE", "SENSE", "SUBJECT_TO"}
_LOOP_WORDS = {"for": "FOR", "in": "_IN", "if": "_IF"}
RESERVED = (*SENSES, *_LOOP_WORDS)

Place = Callable[[Token], Span]


def arranged(tokens: Iterable[Token], place: Place) -> list[Token]:
    """The tokens that the grammar reads. The text must end with a line end."""
    lines = _lines(_with_keywords(list(tokens)), place)
    joined: list[Token] = []
    for line in lines:
        if joined and joined[-1] != ";" and _continues(line):
            joined.pop()
        joined += line
    # A comma may trail in any list. Dropping it here keeps the grammar's tables small.
    ends = ("RPAR", "RSQB", "_END", "SUBJECT_TO")
    followers = [*(token.type for token in joined[1:]), "_END"]
    return [
        token
        for token, following in zip(joined, followers, strict=False)
        if token.type != "COMMA" or following not in ends
    ]


def _with_keywords(tokens: list[Token]) -> list[Token]:
    kept: list[Token] = []
    depth, skip = 0, False
    for token, following in zip(tokens, [*tokens[1:], tokens[-1]], strict=True):
        previous = kept[-1].type if kept else "_END"
        if skip or (token.type == "COLON" and previous in ("SENSE", "SUBJECT_TO")):
            skip = False
            continue
        depth += (token.type in _CLOSERS) - (token.type in ("RPAR", "RSQB"))
        if token.type == "NAME" and previous != "DOT":
            if token in _LOOP_WORDS:
                token.type = _LOOP_WORDS[token]
            elif token == "subject" and following == "to":
                token.type, token.end_pos, skip = "SUBJECT_TO", following.end_pos, True
            elif token in SENSES:
                token.type = "SENSE"
            elif previous == "_END" and token in DECLARATIONS and following.type == "NAME":
                token.type = "DECLARE"
            elif not depth and previous in ("_END", "COMMA", "SUBJECT_TO") and following.type == "COLON":
                token.type, skip = "LABEL", True
        if token.type == "SENSE" and previous == "RSQB":  # var x[n] minimize ...
            kept.append(token.update("_END", "\n"))
        kept.append(token)
    return kept


def _lines(tokens: list[Token], place: Place) -> list[list[Token]]:
    """Lines, each with its end, joined inside brackets and after a trailing operator."""
    lines: list[list[Token]] = []
    line: list[Token] = []
    opened: list[Token] = []
    waiting: Token | None = None  # a line end that counts only if a statement follows
    for token in tokens:
        kind = token.type
        if kind == "_END" and (not line or token != ";" and (opened or line[-1].type in _NEEDS_MORE)):
            waiting = waiting or (token if line else None)
            continue
        if opened and (kind in _STATEMENTS or kind == "_END"):
            break
        if waiting and kind in _STATEMENTS:
            lines.append([*line, waiting])
            line = []
        waiting = None
        line.append(token)
        if kind == "_END":
            lines.append(line)
            line = []
        elif kind in _CLOSERS:
            opened.append(token)
            if len(opened) > MAX_NESTING:
                cause = f"brackets nest past the limit of {MAX_NESTING} levels"
                raise ParseError(cause, "name parts with let", place(token))
        elif kind in ("RPAR", "RSQB"):
            if not opened:
                raise ParseError(
                    f"this {token} closes nothing", "remove it, or open its bracket", place(token)
                )
            if _CLOSERS[opened[-1].type] != kind:
                break
            opened.pop()
    if opened:
        closer = ")" if opened[-1] == "(" else "]"
        raise ParseError(f"this {opened[-1]} is never closed", f"add its {closer}", place(opened[-1]))
    return [*lines, [*line, waiting]] if line else lines


def _continues(line: list[Token]) -> bool:
    """Whether a line belongs to the one before it. A sign may also start a constraint."""
    if line[0].type != "SIGN":
        return line[0].type in _OPERATORS
    depth = 0
    for token in line:
        depth += (token.type in _CLOSERS) - (token.type in ("RPAR", "RSQB"))
        if token.type == "SUBJECT_TO":
            break
        if not depth and token.type in ("RELATION", "EQUAL"):
            return False
    return True
