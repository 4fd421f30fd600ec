import enum


class Verdict(enum.Enum):
    GOOD = enum.auto()
    POOR = enum.auto()
