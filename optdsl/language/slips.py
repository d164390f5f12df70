"""Says what a syntax error most likely was, in the words of someone who writes models."""

from __future__ import annotations

import re
import unicodedata

from optdsl.errors import did_you_mean
from optdsl.language.layout import DECLARATIONS, SENSES
from optdsl.language.tree import Token

Diagnosis = tuple[str, str]  # the cause, and the remedy

_TRANSPOSE = "a transpose is written A.T"
_CHARACTERS = {
    "≤⩽≦": "write <=",
    "≥⩾≧": "write >=",
    "⪰≽≻": "write >>",
    "⪯≼≺": "write <<",
    "−–—": "write a plain minus, -",
    "×·⋅∗⊙": "write * for entries, or @ for a matrix product",
    "÷": "write /",
    "²³¹": "write a power with ^, as in x^2",
    "∞": "write inf",
    "∑": "write sum(...)",
    "√": "write sqrt(...)",
    "∀∈": "a family is written: x[t] >= 0 for t in range(T)",
    "|‖": "write abs(x) for entries, or l1(x), l2(x) or linf(x) for a norm",
    "{}": "group with ( ), and list with [ ]",
    "&": "separate constraints with a comma or a new line",
    "“”‘’`": 'use plain quotes, "like these"',
    '"': "close the quotes on the same line",
    "'": f"close the quotes on the same line; {_TRANSPOSE}",
    "$": "a table's column is written T.name",
}
_STATEMENT_WORDS = {
    "minimize": "min minimise minimum argmin objective",
    "maximize": "max maximise maximum argmax",
    "subject to": "s.t st subject subj such where constraints constraint subject_to subjectto",
    "var": "variable variables vars",
    "param": "parameter parameters params const constant",
}
_MEANT = {word: keyword for keyword, words in _STATEMENT_WORDS.items() for word in words.split()}
_SUBJECT_TO = re.compile(r"s\.t\b|st\b|subject\b|such that", re.IGNORECASE)
_STARTS_OPERAND = ("NAME", "NUMBER", "STRING", "LPAR")
_ENDS_OPERAND = ("NAME", "NUMBER", "STRING", "RPAR", "RSQB")

DISCRETE_WORDS = ("integer", "int", "binary", "bool", "boolean")
DISCRETE = ("integer and binary variables are out of scope", "relax them to bounds, such as 0 <= x <= 1")


def of_character(character: str) -> Diagnosis:
    shown = character if character.isprintable() else unicodedata.name(character, ascii(character))
    hint = next((hint for characters, hint in _CHARACTERS.items() if character in characters), "remove it")
    if character in "\"'":
        return "these quotes are never closed", hint
    return f"the character {shown} has no meaning in a model", hint


def keyword_meant(word: str) -> str | None:
    """The keyword that a statement's first word misspells."""
    word = word.casefold()
    close = did_you_mean(word, SENSES) if len(word) > 5 else None
    if close:
        return SENSES[close.count(SENSES[1])] if word not in _MEANT else _MEANT[word]
    return word if word in DECLARATIONS else _MEANT.get(word)


def of_token(tokens: list[Token], at: int) -> tuple[Token, Diagnosis]:
    """The token to blame, and why, where the parser could not take `tokens[at]`."""
    first = at
    while first and tokens[first - 1].type != "_END":
        first -= 1
    for k in range(max(first, at - 3), at + 1):
        words = " ".join(tokens[k : k + 3]).replace(" . ", ".")
        starts_clause = k == first or tokens[k - 1].type in _ENDS_OPERAND
        if starts_clause and tokens[k].type == "NAME" and _SUBJECT_TO.match(words):
            return tokens[k], ("constraints start with the words subject to", "write subject to")
    opening = tokens[first]
    if opening.type == "NAME" and at == first + 1:
        if opening in DISCRETE_WORDS:
            return opening, DISCRETE
        if opening in DECLARATIONS:
            return tokens[at], (f"{opening} must be followed by a name", f"write {opening} x")
        if meant := keyword_meant(opening):
            return opening, (f"{opening} is not a keyword", f"write {meant}")
    return tokens[at], _misplaced(tokens[first:at], tokens[at], tokens[min(at + 1, len(tokens) - 1)])


def _misplaced(before: list[Token], token: Token, after: Token) -> Diagnosis:
    previous = before[-1] if before else token
    kinds = {earlier.type for earlier in before}
    if token.type == "EQUAL":
        if after in ("<", ">"):
            return f"={after} is not a comparison", f"write {after}="
        if "DECLARE" in kinds or previous.type == "RELATION":
            return "this = is one too many", "give each name its own value: param a = 1, b = 2"
        named = f"; to name a formula, write let {previous} = ..." if len(before) == 1 else ""
        return "= does not compare", f"write == for an equality{named}"
    if token.type == "_END":
        return f"the statement stops short after {previous}", "finish it, or remove what is left over"
    if token.type == "STRING" and token.startswith("'") and previous.type in _ENDS_OPERAND:
        return "' does not transpose", _TRANSPOSE
    if previous.type == "DOT" or token.type in ("TIMES", "POWER") and previous.endswith("."):
        return (
            "a dot takes T or a column's name",
            '* / and ^ act on entries; write T["any name"] for a column',
        )
    if token.type in ("SENSE", "DECLARE") or token in DECLARATIONS and after.type == "NAME":
        return f"{token} starts a statement", "put it on a new line"
    if token.type == "LPAR" and len(before) > 2 and before[-2].type == "DOT":
        return "a model has functions, not methods or modules", f"write {previous}(...) with no dot before it"
    if "DECLARE" in kinds and "EQUAL" not in kinds:
        if token.type == "RELATION":
            return "a declaration takes no comparison", "give a value with =, and bounds under subject to"
        return f"{token} cannot stand here in a declaration", f"write {before[0]} A[m, n], b[m]"
    if token.type in _STARTS_OPERAND and previous.type in _ENDS_OPERAND:
        if token in ("and", "or"):
            return f"{token} is not an operator", "all constraints hold together; separate them with commas"
        hint = "write * to multiply, @ for a matrix product, or a comma between items"
        return f"an operator is missing between {previous} and {token}", hint
    if token.type == "FOR":
        return "a family cannot stand here", "add up its members: sum(... for k in range(K))"
    if "FOR" in kinds and "_IN" not in kinds:
        return (
            f"{token} cannot stand here in a family",
            "write one name a loop: for i in range(m) for j in ...",
        )
    if token.type == "COLON" and "LSQB" not in kinds:
        return "a colon cannot stand here", "name a constraint with one word; count with range(start, stop)"
    if token.type == "COMMA" and "SENSE" in kinds:
        return "the objective is one formula", "put subject to before the constraints"
    if token.type in ("_IN", "_IF"):
        return f"{token} belongs to a family, after for", "bounds are written 0 <= x <= 1"
    if not before:
        return f"a statement cannot start with {token}", "start with data, param, var, let or minimize"
    return f"{token} cannot follow {previous}", "look for a missing name, number or bracket"
