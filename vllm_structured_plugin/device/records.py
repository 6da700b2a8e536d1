"""Defines how masks are stored, in the engine core and on the device alike.

A table is an array of 32-bit words. It holds *rows*, which are whole bitmasks, and *records*. A
record is a mask: the address of a base row, and the words in which the mask differs from it. Most
masks differ little from one of a few rows, so a table holds many more masks than it could rows.

Both are appended and never changed. When the table is full it is cleared, and begins again.
"""

# A record.
BASE = 0  # where its row lies in the table
PATCH_COUNT = 1
PATCHES = 2  # and onwards, by rising PATCH_INDEX, with no index twice
# A patch.
PATCH_INDEX = 0  # in the row
PATCH_WORD = 1
PATCH_SIZE = 2

# Beyond this, a mask gets a row of its own. So many patches take as much memory as a row of 32,768
# tokens.
MAX_PATCHES = 512

# A mask's id is where its record lies. An id below zero, `~n`, stands for the step's nth own row.
UNMASKED = 0  # every token is allowed
FIRST_ADDRESS = 1


def max_new_words(rows: int, row_words: int) -> int:
    """Return the most words that one step can add: a base row and a record for each row."""
    return rows * (row_words + PATCHES + MAX_PATCHES * PATCH_SIZE)
