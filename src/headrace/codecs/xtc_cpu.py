"""The XTC decoder of the host. `headrace.codecs.xtc` describes the format, and xtc.cu is this file's twin.

It indexes only arrays, so NUMBA_BOUNDSCHECK covers every read and write.
"""

from typing import Any

import numpy as np

from headrace.jit import Intrinsic, entry, inlined, inner

BAD_HEADER, ENDS_EARLY, BAD_RUN, OUT_OF_BOUNDS, ENDS_LATE = 1, 2, 3, 4, 5

_MAGIC, _MAGIC_2023 = 1995, 2023
_MOST_PLAIN_ATOMS = 9
# The words of a header.
_ATOMS, _ATOMS_AGAIN, _PRECISION, _LOWEST, _HIGHEST, _STEP_BITS, _LENGTH = 1, 13, 14, 15, 18, 21, 22
_WORD = 0xFFFFFFFF
_LARGEST_JOINT_SPAN = 0xFFFFFF
_FEWEST_STEP_BITS = 9
_MOST_QUICK_BITS = 48

# fmt: off
_STEP_SPANS = np.array([
    0, 0, 0, 0, 0, 0, 0, 0, 0, 8, 10, 12, 16, 20, 25, 32, 40, 50, 64, 80, 101, 128, 161, 203, 256, 322, 406, 512,
    645, 812, 1024, 1290, 1625, 2048, 2580, 3250, 4096, 5060, 6501, 8192, 10321, 13003, 16384, 20642, 26007, 32768,
    41285, 52015, 65536, 82570, 104031, 131072, 165140, 208063, 262144, 330280, 416127, 524287, 660561, 832255,
    1048576, 1321122, 1664510, 2097152, 2642245, 3329021, 4194304, 5284491, 6658042, 8388607, 10568983, 13316085,
    16777216,
])
# fmt: on
"""By the bits of a step: how many values each of its three integers can take. The format fixes them."""
_STEP_RECIPROCALS = 1 / np.maximum(_STEP_SPANS, 1)[:, None] ** [2, 1]


@Intrinsic
def _swapped(context: Any, number: Any) -> Any:
    return number(number), lambda context, builder, signature, arguments: builder.bswap(arguments[0])


@inlined
def _window(frame: Any, bit: Any) -> Any:
    """At least the next 57 bits, at the top of an integer. No caller uses those past the end."""
    at, number = min(bit >> 3, len(frame) - 8), np.uint64(0)
    for byte in range(8):  # This compiles to one load.
        number |= np.uint64(frame[np.uint64(at + byte)]) << np.uint64(8 * byte)
    return _swapped(number) << np.uint64((bit - 8 * at) & 63)


@inlined
def _bits(frame: Any, bit: Any, count: Any) -> Any:
    return np.int64(_window(frame, bit) >> np.uint64(64 - count))


@inlined
def _signed(frame: Any, word: Any) -> Any:
    return np.int64(np.int32(_bits(frame, 32 * word, 32)))


@inlined
def _real(frame: Any, word: Any) -> Any:
    return np.uint32(_bits(frame, 32 * word, 32)).view(np.float32)


@inlined
def _low_byte_first(frame: Any, bit: Any, count: Any) -> Any:
    """A number of 1 to 56 bits, stored as whole bytes from the lowest, and then the bits that are left."""
    window, rest = _window(frame, bit), count & 7
    top = np.int64(window >> np.uint64(64 - count)) & ((1 << rest) - 1)
    return (np.int64(_swapped(window)) & ((1 << (count - rest)) - 1)) | top << (count - rest)


@inlined
def _divide(number: Any, divisor: Any) -> Any:
    quotient = np.int64(np.uint64(number) // np.uint64(divisor))
    return quotient, number - quotient * divisor


@inner
def _long_digits(frame: Any, bit: Any, count: Any, middle_span: Any, last_span: Any) -> Any:
    """As `_digits`, for 33 to 72 bits: a long division in two places."""
    low, high = _low_byte_first(frame, bit, 32), _low_byte_first(frame, bit + 32, count - 32)
    high, carried = _divide(high, last_span)
    low, last = _divide(carried << 32 | low, last_span)
    first, middle = _divide(high << 32 | low, middle_span)
    return first, middle, last


@inlined
def _reciprocals(middle_span: Any, last_span: Any) -> Any:
    return 1 / (np.float64(middle_span) * last_span), 1 / np.float64(last_span)


@inlined
def _digits(frame: Any, bit: Any, count: Any, middle_span: Any, last_span: Any, reciprocals: Any) -> Any:
    """The three digits of a number of `count` bits."""
    if count > _MOST_QUICK_BITS:
        return _long_digits(frame, bit, count, middle_span, last_span)
    number = _low_byte_first(frame, bit, count)
    # Multiplying is quicker than dividing. The half keeps a quotient further from an integer than rounding moves it.
    first, pair = np.int64((number + 0.5) * reciprocals[0]), np.int64((number + 0.5) * reciprocals[1])
    return first, pair - first * middle_span, number - pair * last_span


@inner
def _bit_length(number: Any) -> Any:
    count = 0
    while number >> count:
        count += 1
    return count


@inner
def _product_bits(spans: Any) -> Any:
    """The bit length of the product of three spans of 24 bits, which one integer cannot hold."""
    pair = spans[0] * spans[1]
    low = (pair & _WORD) * spans[2]
    high = (pair >> 32) * spans[2] + (low >> 32)
    return 32 + _bit_length(high) if high else _bit_length(low)


@inlined
def _put(out: Any, atom: Any, x: Any, y: Any, z: Any, lowest: Any, spans: Any, nm_per_unit: Any) -> Any:
    """Write an atom, if `out` has room for it. Says whether it lies within the frame's bounds."""
    if 3 * atom < len(out):
        place = np.uint64(3 * atom)
        out[place] = np.float32(x + lowest[0]) * nm_per_unit * np.float32(10)
        out[place + np.uint64(1)] = np.float32(y + lowest[1]) * nm_per_unit * np.float32(10)
        out[place + np.uint64(2)] = np.float32(z + lowest[2]) * nm_per_unit * np.float32(10)
    return (x | y | z | (spans[0] - 1 - x) | (spans[1] - 1 - y) | (spans[2] - 1 - z)) >= 0


@inner
def _decode_groups(frame: Any, bit: Any, declared_bytes: Any, out: Any) -> Any:
    atom_count, step_bits = _signed(frame, _ATOMS), _signed(frame, _STEP_BITS)
    precision = _real(frame, _PRECISION)
    lowest = _signed(frame, _LOWEST), _signed(frame, _LOWEST + 1), _signed(frame, _LOWEST + 2)
    spans = (
        _signed(frame, _HIGHEST) - lowest[0] + 1,
        _signed(frame, _HIGHEST + 1) - lowest[1] + 1,
        _signed(frame, _HIGHEST + 2) - lowest[2] + 1,
    )
    widest = max(spans[0], spans[1], spans[2])
    if not 0 < precision < np.inf or min(spans[0], spans[1], spans[2]) < 1 or widest > _WORD:
        return BAD_HEADER
    nm_per_unit = np.float32(1) / precision
    axis_bits = _bit_length(spans[0]), _bit_length(spans[1]), _bit_length(spans[2])
    is_joint = widest <= _LARGEST_JOINT_SPAN
    full_bits = _product_bits(spans) if is_joint else axis_bits[0] + axis_bits[1] + axis_bits[2]
    end_bit = 8 * min(declared_bytes, len(frame))

    reciprocals = _reciprocals(spans[1], spans[2])

    atom = run = 0
    while 3 * atom < len(out):
        flag = _bits(frame, bit + full_bits, 6)
        step_bit, change = bit + full_bits + 1, 0
        if flag >= 32:
            step_bit, run, change = step_bit + 5, (flag - 32) // 3, (flag - 32) % 3 - 1
        if atom + run >= atom_count or (run and not _FEWEST_STEP_BITS <= step_bits < len(_STEP_SPANS)):
            return BAD_RUN
        if step_bit + run * step_bits > end_bit:
            return ENDS_EARLY

        if is_joint:
            x, y, z = _digits(frame, bit, full_bits, spans[1], spans[2], reciprocals)
        else:
            x = _bits(frame, bit, axis_bits[0])
            y = _bits(frame, bit + axis_bits[0], axis_bits[1])
            z = _bits(frame, bit + axis_bits[0] + axis_bits[1], axis_bits[2])
        # The full atom is the group's second where a run follows: water packs best with its oxygen in the middle.
        is_inside = _put(out, atom + min(run, 1), x, y, z, lowest, spans, nm_per_unit)
        for index in range(run):
            row = np.uint64(step_bits)
            span, of_span = _STEP_SPANS[row], (_STEP_RECIPROCALS[row, 0], _STEP_RECIPROCALS[row, 1])
            step = _digits(frame, step_bit + index * step_bits, step_bits, span, span, of_span)
            x, y, z = x + step[0] - (span >> 1), y + step[1] - (span >> 1), z + step[2] - (span >> 1)
            is_inside &= _put(out, atom + index + min(index, 1), x, y, z, lowest, spans, nm_per_unit)
        if not is_inside:
            return OUT_OF_BOUNDS
        bit, atom, step_bits = step_bit + run * step_bits, atom + 1 + run, step_bits + change
    return ENDS_LATE if atom == atom_count and declared_bytes - (bit + 7) // 8 >= 4 else 0


@inner
def _decode_frame(frame: Any, out: Any) -> Any:
    word_count = len(frame) // 4
    if word_count <= _PRECISION:
        return BAD_HEADER
    magic, atom_count = _signed(frame, 0), _signed(frame, _ATOMS)
    is_known = magic in (_MAGIC, _MAGIC_2023)
    if not is_known or _signed(frame, _ATOMS_AGAIN) != atom_count or 3 * atom_count < len(out):
        return BAD_HEADER
    if atom_count <= _MOST_PLAIN_ATOMS:
        if word_count < _PRECISION + len(out):
            return ENDS_EARLY
        for index in range(len(out)):
            out[index] = _real(frame, _PRECISION + index) * np.float32(10)
        return 0
    header_words = _LENGTH + (1 if magic == _MAGIC else 2)
    if word_count <= header_words:
        return ENDS_EARLY
    packed_bytes = _signed(frame, header_words - 1) & _WORD
    if magic == _MAGIC_2023:
        packed_bytes |= min(_signed(frame, _LENGTH) & _WORD, 0xFFFF) << 32
    return _decode_groups(frame, 32 * header_words, 4 * header_words + packed_bytes, out)


@entry
def decode(packed: Any, starts: Any, sizes: Any, out: Any, frame_values: Any, atom_count: Any) -> Any:
    """Gives the row of the first frame that fails and its status, or a status of 0."""
    for row in range(len(starts)):
        frame = packed[starts[row] : starts[row] + sizes[row] // 4 * 4]
        status = _decode_frame(frame, out[row * frame_values : row * frame_values + 3 * atom_count])
        if status:
            return row, status
    return 0, 0
