"""A slow model of the chip's arithmetic in fractions, written from the manual and sharing no code with the emulator."""

import math
from fractions import Fraction
from typing import NamedTuple

from hypothesis import strategies as st

TWO = Fraction(2)


class Kind(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    skipped_bits: int

    @property
    def width(self):
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self):
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def top(self):
        return 2**self.exponent_bits - 1

    def pack(self, negative, exponent, mantissa):
        return ((int(negative) << self.exponent_bits | exponent) << self.mantissa_bits) | mantissa

    def unpack(self, bits):
        return bits >> (self.width - 1), (bits >> self.mantissa_bits) & self.top, bits % 2**self.mantissa_bits

    def value(self, bits):
        negative, exponent, mantissa = self.unpack(bits)
        if exponent in (0, self.top):
            return (-1) ** negative * math.inf if exponent else Fraction(0)
        return (-1) ** negative * (1 + mantissa / TWO**self.mantissa_bits) * TWO ** (exponent - self.bias)

    def nearest(self, value):
        if value == 0:
            return 0
        if abs(value) == math.inf:
            return self.pack(value < 0, self.top, 0)
        power = abs(value.numerator).bit_length() - value.denominator.bit_length()
        power -= abs(value) < TWO**power
        digits = round(abs(value) / TWO ** (power - self.mantissa_bits))
        if digits == 2 ** (self.mantissa_bits + 1):
            power, digits = power + 1, digits // 2
        if power + self.bias >= self.top:
            return self.pack(value < 0, self.top, 0)
        return self.pack(value < 0, power + self.bias, digits - 2**self.mantissa_bits) if power + self.bias > 0 else 0


HALF, SINGLE, DOUBLE = Kind(6, 9, 0), Kind(8, 23, 5), Kind(11, 52, 16)
KINDS = {"h": HALF, "f": SINGLE, "g": SINGLE, "d": DOUBLE}


def numbers(kind, count):
    """Lists of bits that favour near exponents, zeros, infinities, the ends of the range and full mantissas."""

    def build(random):
        centre = random.choice([kind.bias, kind.bias, kind.bias, 3, kind.top - 3, random.randrange(kind.top)])
        spread, special = random.choice([0, 1, 4, 12, 25]), random.choice([0, 0, 0.02, 0.3])
        ones = 2**kind.mantissa_bits - 1

        def one():
            exponent = min(max(centre + random.randint(-spread, spread), 1), kind.top - 1)
            if random.random() < special:
                exponent = random.choice([0, 0, kind.top])
            shift = random.randrange(kind.mantissa_bits)
            mantissas = [random.randint(0, ones)] * 3 + [0, ones, ones >> shift << shift, 1 << shift]
            return kind.pack(random.random() < 0.5, exponent, random.choice(mantissas))

        return [one() for _ in range(count)]

    return st.randoms(use_true_random=True).map(build)


def _times(left, right, skipped_bits):
    skipped = (left % 2**skipped_bits) * (right % 2**skipped_bits)
    return left * right - skipped + (2 ** (2 * skipped_bits - 2) if skipped else 0)


def _plus(product, addend, lowest_digit):
    if math.inf in (abs(product), abs(addend)):
        return math.inf if math.inf in (product, addend) else -math.inf
    if lowest_digit is not None and (digits := abs(addend) / lowest_digit).denominator != 1:
        addend = (1 if addend > 0 else -1) * (math.floor(digits) | 1) * lowest_digit if digits >= 0.5 else 0
    return product + addend


def multiply_add(kind, left, right, addend):
    """The unrounded value, for the bits of the factors and the value of the addend."""
    first, second = kind.value(left), kind.value(right)
    if first == 0 or second == 0:
        return addend
    sign = 1 if (first > 0) == (second > 0) else -1
    if math.inf in (abs(first), abs(second)):
        return _plus(sign * math.inf, addend, None)
    (_, left_exponent, left), (_, right_exponent, right) = kind.unpack(left), kind.unpack(right)
    unit = TWO ** (left_exponent + right_exponent - 2 * (kind.bias + kind.mantissa_bits))
    product = sign * unit * _times(left + 2**kind.mantissa_bits, right + 2**kind.mantissa_bits, kind.skipped_bits)
    return _plus(product, addend, None if kind == HALF else unit * 2**kind.skipped_bits)


def block_float(precision, block, kept=None, extend=False):
    kind = KINDS[precision]
    kept = kept or (18 if precision == "g" else kind.mantissa_bits)
    spare = kind.mantissa_bits - kept
    fields = [kind.unpack(bits) for bits in block]
    largest = max(exponent for _, exponent, _ in fields)
    if largest == 0:
        return [kind.pack(negative, 0, 0) for negative, _, _ in fields]
    carries = any(exponent == largest and mantissa >> spare == 2**kept - 1 for _, exponent, mantissa in fields)
    common = largest + carries + (spare if precision == "h" else 0)
    if common >= kind.top:
        return [kind.pack(negative, kind.top, 0) for negative, _, _ in fields]
    result = []
    for bits, (negative, exponent, mantissa) in zip(block, fields, strict=True):
        gap = common - exponent - spare
        small = extend and (gap > 6 or (gap == 6 and mantissa >> spare != 2**kept - 1))
        unit = TWO ** (common - 6 * small - kind.bias - kind.mantissa_bits + 1)
        grain = 2**spare if precision == "g" else 1
        digits = round(abs(kind.value(bits)) / unit / grain) * grain
        result.append(kind.pack(negative, 0 if small or (extend and not digits) else common, digits))
    return result


def dot_add(precision, row, vector, addend):
    """The unrounded value, for two blocks of block-float bits and the value of the addend."""
    kind = KINDS[precision]
    exponents = [max(kind.unpack(bits)[1] for bits in block) for block in (row, vector)]
    if 0 in exponents:
        return addend
    if kind.top in exponents:
        return math.inf
    total = Fraction(0)
    for left, right in zip(map(kind.unpack, row), map(kind.unpack, vector), strict=True):
        extended = (left[1] == 0) + (right[1] == 0)
        total += (-1) ** (left[0] + right[0]) * _times(left[2], right[2], kind.skipped_bits) / TWO ** (6 * extended)
    unit = TWO ** (sum(exponents) - 2 * (kind.bias + kind.mantissa_bits - 1))
    lowest_digit = {"h": None, "g": unit * 2**10}.get(precision, unit * 2**kind.skipped_bits)
    return _plus(total * unit, addend, lowest_digit)


def tree_sum(kind, terms):
    """The unrounded value of one stage."""
    numbers = [kind.value(bits) for bits in terms]
    if any(abs(number) == math.inf for number in numbers):
        return math.inf if math.inf in numbers else -math.inf
    unit = TWO ** (max(kind.unpack(bits)[1] for bits in terms) - kind.bias - kind.mantissa_bits - 3)
    return sum(round(number / unit) for number in numbers) * unit
