"""The tokenizer of BIF and NET.

The patterns use possessive quantifiers, so they never backtrack and reading takes
linear time. Lists, which are most of a file, are matched whole rather than by token.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

STRING = r'"(?:[^"\\]++|\\.)*+"'
C_COMMENTS = r"//[^\n]*+|/\*.*?(?:\*/|\Z)"
SYMBOLS = r"\s(){}\[\]|,;="


class Scanner:
    """Consumes the tokens of a text, skipping whitespace and comments.

    Parameters
    ----------
    text : str
    comment_prefix : str
        A character that starts a line comment, in addition to C-style comments.
    """

    def __init__(self, text: str, comment_prefix: str = "") -> None:
        comment = C_COMMENTS + (rf"|{comment_prefix}[^\n]*+" if comment_prefix else "")

        def compile_pattern(pattern: str) -> re.Pattern[str]:
            return re.compile(pattern, re.DOTALL)

        def make_run_pattern(stops: str) -> str:
            return rf'[^{stops}"/{comment_prefix}]++|/(?![/*])'

        self._whitespace = compile_pattern(rf"(?:\s++|{comment})*+")
        self._word = compile_pattern(rf"{STRING}|(?:{make_run_pattern(SYMBOLS)})++")
        self._comments = compile_pattern(rf"({STRING})|{comment}")
        self._lists = {
            end: compile_pattern(
                rf"(?:{make_run_pattern('{}' + end)}|{STRING}|{comment})*+"
            )
            for end in ";{})"
        }
        self._text, self._comment_prefix, self._offset = text, comment_prefix or "/", 0
        #: The offset whose line an error reports: the start of the last token. A reader
        #: that validates a statement later restores it.
        self.error_offset = 0
        self._advance_to(0)

    @contextmanager
    def add_line_to_errors(self) -> Iterator[None]:
        """Prefix the message of a `ValueError` with the line of `error_offset`."""
        try:
            yield
        except ValueError as error:
            line = self._text.count("\n", 0, self.error_offset) + 1
            raise ValueError(f"Line {line}: {error}") from error

    def has_tokens(self) -> bool:
        """Return whether any token remains."""
        return self._offset < len(self._text)

    def accept(self, symbol: str) -> bool:
        """Consume `symbol` if it is next, and return whether it was."""
        if is_next := self._text.startswith(symbol, self._offset):
            self._advance_to(self._offset + len(symbol))
        return is_next

    def expect(self, symbol: str) -> None:
        """Consume `symbol`, or raise `ValueError`."""
        if not self.accept(symbol):
            self._raise_unexpected(repr(symbol))

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match `pattern` at the current offset without consuming it."""
        return pattern.match(self._text, self._offset)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Consume `pattern` if it matches at the current offset."""
        if match := self.peek(pattern):
            self._advance_to(match.end())
        return match

    def read_word(self, description: str) -> str:
        """Consume a word or a quoted string; an error names `description`."""
        return unquote_word(
            (self.match(self._word) or self._raise_unexpected(description))[0]
        )

    def read_keyword(self, *options: str) -> str:
        """Consume one of the words in `options`."""
        match = self.peek(self._word)
        if not (match and match[0] in options):
            self._raise_unexpected(" or ".join(map(repr, options)))
        self._advance_to(match.end())
        return match[0]

    def read_until(self, end: str) -> str:
        """Consume text through the symbol `end`, and return it without comments."""
        start, match = self._offset, self.peek(self._lists[end])
        assert match  # an empty list matches
        self._offset, text = match.end(), match[0]
        self.expect(end)
        self.error_offset = start
        if "/" in text or self._comment_prefix in text:
            # Spaces replace comments, which preserves offsets for `read_numbers`.
            return self._comments.sub(lambda m: m[1] or " " * len(m[0]), text)
        return text

    def read_numbers(self, separators: str) -> list[float]:
        """Consume a list of numbers and its final semicolon."""
        text = self.read_until(";")
        for separator in separators:
            text = text.replace(separator, " ")
        try:
            return [*map(float, text.split())]
        except ValueError:
            start = self.error_offset
            for match in re.finditer(r"\S+", text):
                self.error_offset = start + match.start()
                parse_float(match[0])
            raise

    def _advance_to(self, offset: int) -> None:
        whitespace = self._whitespace.match(self._text, offset)
        assert whitespace  # the pattern matches the empty string
        self.error_offset, self._offset = self._offset, whitespace.end()

    def _raise_unexpected(self, expected: str) -> NoReturn:
        self.error_offset = self._offset
        actual = self._text[self._offset : self._offset + 30].partition("\n")[0]
        raise ValueError(
            f"Expected {expected}, but found "
            + (f"{actual!r}." if actual else "the end of the file. Is it truncated?")
        )


def unquote_word(word: str) -> str:
    """Return a word, or the text of a quoted string."""
    if len(word) > 1 and word[0] == word[-1] == '"':
        return re.sub(r'\\(["\\])', r"\1", word[1:-1])
    return word


def split_words(text: str, separators: str = "") -> list[str]:
    """Split `text` at whitespace and `separators`, except inside quotes."""
    if '"' in text:
        pattern = rf"{STRING}|[^\s{separators}]+"
        return [*map(unquote_word, re.findall(pattern, text, re.DOTALL))]
    for separator in separators:
        text = text.replace(separator, " ")
    return text.split()


def parse_float(word: str) -> float:
    """Read one number."""
    try:
        return float(word)
    except ValueError:
        raise ValueError(f"Expected a number, but found {word[:30]!r}.") from None
