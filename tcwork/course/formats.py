"""Number formats, and what each makes of a value. This is exact arithmetic on the host, not a GPU run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple


class Stored(NamedTuple):
    value: float
    sign: str
    exponent: str
    mantissa: str


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    has_infinity: bool = True  # e4m3 uses the top exponent for numbers, and keeps one code for NaN

    @property
    def _bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def _largest_code(self) -> int:
        codes = 1 << self.exponent_bits + self.mantissa_bits
        return codes - (1 << self.mantissa_bits) - 1 if self.has_infinity else codes - 2

    @property
    def largest(self) -> float:
        return self._decode(self._largest_code)

    def store(self, x: float) -> Stored:
        """Rounds to the nearest, ties to even."""
        exponent = max(math.frexp(x)[1] - 1, 1 - self._bias) if x else 1 - self._bias
        steps = round(math.ldexp(abs(x), self.mantissa_bits - exponent))
        code = min((exponent + self._bias - 1 << self.mantissa_bits) + steps, self._largest_code + 1)
        beyond = math.inf if self.has_infinity else math.nan
        value = math.copysign(self._decode(code) if code <= self._largest_code else beyond, x)
        bits = f"{code:0{self.exponent_bits + self.mantissa_bits}b}"
        return Stored(value, str(int(math.copysign(1, x) < 0)), bits[: self.exponent_bits], bits[self.exponent_bits :])

    def _decode(self, code: int) -> float:
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        leading_one = 1 << self.mantissa_bits if exponent else 0
        return math.ldexp(leading_one + mantissa, max(exponent, 1) - self._bias - self.mantissa_bits)


@dataclass(frozen=True)
class Int8Format:
    largest: float = 127

    def store(self, x: float) -> Stored:
        """With a scale of 1."""
        whole = min(max(round(x), -128), 127)
        bits = f"{whole % 256:08b}"
        return Stored(whole, bits[0], "", bits[1:])


FORMATS: dict[str, FloatFormat | Int8Format] = {
    "fp32": FloatFormat(8, 23),
    "tf32": FloatFormat(8, 10),
    "fp16": FloatFormat(5, 10),
    "bf16": FloatFormat(8, 7),
    "fp8": FloatFormat(4, 3, has_infinity=False),
    "int8": Int8Format(),
}
