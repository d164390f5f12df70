"""Text to a syntax tree, through the grammar in `grammar/optdsl.lark`."""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from optdsl.codegen.cache import directory
from optdsl.errors import ParseError, Span, located
from optdsl.language import slips
from optdsl.language.layout import arranged
from optdsl.language.tree import Node, Objective, Requirement, Source, Token, TreeBuilder

MAX_CHARACTERS = 1_000_000


@cache
def _parser() -> Any:
    from lark import Lark

    package = Path(__file__).parents[1]
    # A wheel holds the grammar inside the package; a checkout holds it beside the package.
    folder = package / "grammar" if (package / "grammar").is_dir() else package.parent / "grammar"
    grammar = (folder / "optdsl.lark").read_text(encoding="utf-8")
    # Building the tables takes far longer than reading them. Lark rebuilds a stale or damaged file.
    cache = directory()
    tables = cache is not None and str(cache / f"grammar.{sys.implementation.cache_tag}.lalr")
    return Lark(grammar, parser="lalr", lexer="basic", transformer=TreeBuilder(), cache=tables)


def normalized(text: str) -> str:
    """The text that spans count in: no byte-order mark, and one kind of line end."""
    if not isinstance(text, str):
        hint = "read a model file with optdsl.load(path)"
        raise ParseError(f"a model's text is a str, not a {type(text).__name__}", hint)
    if len(text) > MAX_CHARACTERS:
        cause = f"the model is past the limit of {MAX_CHARACTERS:,} characters"
        raise ParseError(cause, "bind large arrays as data, and write repeated terms as a family")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=32)
def parse(text: str, file: str) -> Source:
    """The tree of `normalized` text."""
    from lark import UnexpectedCharacters, UnexpectedToken

    def place(token: Token) -> Span:
        return Span(text, file, token.start_pos, token.end_pos)

    parser = _parser().parse_interactive(text + "\n\n")  # two, since a backslash may swallow one
    try:
        tokens = arranged(parser.lexer_thread.lex(None), place)
    except UnexpectedCharacters as error:
        at = error.pos_in_stream or 0
        raise ParseError(*slips.of_character(text[at]), Span(text, file, at, at + 1)) from None
    for at, token in enumerate(tokens):
        try:
            parser.feed_token(token)
        except UnexpectedToken:
            blamed, diagnosis = slips.of_token(tokens, at)
            raise ParseError(*diagnosis, place(tokens[at - 1] if blamed.type == "_END" else blamed)) from None
        except ParseError:
            with located(place(tokens[at - 1])):
                raise
    return _source(parser.feed_eof(), text, file)


def _source(statements: list[Any], text: str, file: str) -> Source:
    """Checks what the grammar leaves open: one objective, and constraints only after `subject to`."""

    def fault(cause: str, hint: str, node: Node) -> ParseError:
        return ParseError(cause, hint, Span(text, file, node.start, node.stop))

    declarations, objectives, requirements, constraining = [], [], [], False
    for statement in statements:
        if isinstance(statement, Objective):
            objectives.append(statement)
        elif isinstance(statement, tuple):
            declarations.append(statement)
        else:
            for item in statement:
                if not isinstance(item, Requirement):
                    constraining = True
                elif diagnosis := _stray(item, constraining, text):
                    raise fault(*diagnosis, item.formula)
                else:
                    requirements.append(item)
    if not objectives:
        hint = "add a line such as minimize sumsq(A@x - b); to find any feasible point, minimize 0"
        end = len(text.rstrip())
        raise ParseError("the model has no objective", hint, Span(text, file, max(end - 1, 0), end))
    if objectives[1:]:
        raise fault("the model has a second objective", "add the two, with weights", objectives[1].sense)
    return Source(tuple(declarations), objectives[0], tuple(requirements))


def _stray(requirement: Requirement, constraining: bool, text: str) -> slips.Diagnosis | None:
    formula = requirement.formula
    compares = (formula.children[0] if formula.kind == "family" else formula).kind == "comparison"
    if compares and constraining:
        return None
    written = text[(requirement.label or formula).start : formula.stop]
    if re.fullmatch(r"[\w.]+\.(opt|txt)|[\w./]*/\w+\.opt", written) and written == text.strip():
        return "this is a file's name, not a model", "read a model file with optdsl.load(path)"
    word = re.match(r"s\.t\b|\w*", written, re.IGNORECASE)
    if word and not constraining and (meant := slips.keyword_meant(word[0])):
        return f"{word[0]} is not a keyword", f"write {meant}"
    if compares:
        return "a constraint stands before subject to", "put the words subject to before the first one"
    hint = "to continue the line before, end that line with an operator"
    if constraining:
        return "this constraint compares nothing", f"add ==, <= or >=; {hint}"
    return "this formula belongs to no statement", f"start it with minimize or let; {hint}"
