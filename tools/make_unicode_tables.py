"""Prints csrc/text/unicode_tables.inc from the Unicode data of the Python that runs it.

Use Python 3.14: its Unicode 16 is what the patterns of Hugging Face's `tokenizers` follow.
"""

import textwrap
import unicodedata
from collections.abc import Callable, Iterator

CODE_POINTS = range(0x110000)
HANGUL_SYLLABLES = range(0xAC00, 0xD7A4)  # these compose by arithmetic


def char_class(char: str) -> str:
    category = unicodedata.category(char)[0]
    # White_Space, which unlike str.isspace leaves out U+001C to U+001F.
    if category == "Z" or char in "\t\n\v\f\r\x85":
        return "S"
    return category if category in "LN" else "O"


def runs(value_of: Callable[[str], object]) -> Iterator[str]:
    previous = None
    for code in CODE_POINTS:
        value = value_of(chr(code))
        if value != previous:
            yield f"{{{code:#x},{value}}}"
        previous = value


def canonical_mappings() -> Iterator[tuple[int, int, int]]:
    """Each character with the one or two that it decomposes into; a missing second is 0."""
    for code in CODE_POINTS:
        mapping = unicodedata.decomposition(chr(code))
        if mapping and not mapping.startswith("<") and code not in HANGUL_SYLLABLES:
            first, second, *_ = (*(int(part, 16) for part in mapping.split()), 0)
            yield code, first, second


def print_table(declaration: str, entries: list[str]) -> None:
    print(f"\nconstexpr {declaration}[] = {{")
    print(textwrap.fill(", ".join(entries), 100, initial_indent="  ", subsequent_indent="  "))
    print("};")


def main() -> None:
    mappings = list(canonical_mappings())
    composable = [entry for entry in mappings if unicodedata.is_normalized("NFC", chr(entry[0]))]
    composable.sort(key=lambda entry: entry[1:])
    spell = "{{{:#x},{:#x},{:#x}}}".format

    print(f"// Made by tools/make_unicode_tables.py from Unicode {unicodedata.unidata_version}.")
    print_table("Run kClassRuns", list(runs(char_class)))
    print_table("Run kCombiningRuns", list(runs(unicodedata.combining)))
    print_table("Mapping kDecompositions", [spell(*entry) for entry in mappings])
    print_table("Mapping kCompositions", [spell(*entry) for entry in composable])


if __name__ == "__main__":
    main()
